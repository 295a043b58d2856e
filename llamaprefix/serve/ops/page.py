"""The operator's page. It holds no data itself, and fetches its content with the visitor's key."""

from __future__ import annotations

import base64
import hashlib
import html
from importlib.resources import files
from typing import Literal

import jinja2
from fastapi import FastAPI, Request
from rich.filesize import decimal
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response

from llamaprefix.serve.http.gate import Rules
from llamaprefix.serve.ops.activity import MINUTES, Counts
from llamaprefix.serve.service import Service

_MOST_CAUSES = 3


def add_page(app: FastAPI, service: Service, rules: Rules) -> None:
    page = files("llamaprefix.serve.ops").joinpath("page.html").read_text("utf-8")
    script = page.partition("<script>")[2].partition("</script>")[0]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    headers = {
        "Content-Security-Policy": (
            f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
            "connect-src 'self'; img-src data:; frame-ancestors 'none'"
        ),
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    templates.filters |= {"size": decimal, "commas": "{:,}".format, "duration": _duration}

    # Relative, so that they hold behind a proxy's sub-path.
    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def front_door() -> Response:
        return RedirectResponse("cache")

    @app.get("/cache/", include_in_schema=False)
    async def with_a_slash() -> Response:
        return RedirectResponse("../cache")

    @app.get("/cache")
    async def live_page() -> Response:
        return HTMLResponse(page, headers=headers)

    @app.get("/cache/overview")
    async def overview(request: Request, text: bool = False) -> Response:
        tenant = request.scope["tenant"]
        replicas = dict(sorted((await service.overviews(tenant, text=text)).items()))
        by_minute = zip(*(each.minutes for each in replicas.values()), strict=True)
        total = Counts.total(minutes := list(map(Counts.total, by_minute)))
        content = templates.get_template("overview.html").render(
            replicas=replicas,
            minutes=minutes,
            total=total,
            span=MINUTES,
            causes=total.lost_tokens.most_common(_MOST_CAUSES),
            # The tiers and the queue would tell one tenant of the others' traffic.
            shows_tiers=not tenant.id or set(rules.tenants.values()) == {tenant},
        )
        return HTMLResponse(content, headers=headers)

    @app.get("/cache/picture")
    async def picture(
        request: Request, text: bool = False, format: Literal["text", "html"] = "text"
    ) -> Response:
        replicas = await service.overviews(request.scope["tenant"], text=text)
        parts = []
        for name, each in sorted(replicas.items()):
            if len(replicas) > 1:
                title = f"Replica {name}"
                parts.append(title if format == "text" else f"<h2>{html.escape(title)}</h2>")
            parts.append(f"{each.picture}\n" if format == "text" else each.picture._repr_html_())
        kind = PlainTextResponse if format == "text" else HTMLResponse
        return kind("\n".join(parts), headers=headers)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
