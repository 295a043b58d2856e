"""The live page. It holds no data itself, and fetches the picture with the visitor's key."""

from __future__ import annotations

import base64
import hashlib
import html
from importlib.resources import files
from typing import Literal

from fastapi import FastAPI, Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response

from llamaprefix.serve.service import Service


def add_page(app: FastAPI, service: Service) -> None:
    page = files("llamaprefix.serve").joinpath("page.html").read_text("utf-8")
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

    @app.get("/cache")
    async def live_page() -> Response:
        return HTMLResponse(page, headers=headers)

    @app.get("/cache/picture")
    async def picture(
        request: Request, text: bool = False, format: Literal["text", "html"] = "text"
    ) -> Response:
        pictures = await service.pictures(request.scope["tenant"], text=text)
        parts = []
        for replica, each in sorted(pictures.items()):
            if len(pictures) > 1:
                title = f"Replica {replica}"
                parts.append(title if format == "text" else f"<h2>{html.escape(title)}</h2>")
            parts.append(f"{each}\n" if format == "text" else each._repr_html_())
        kind = PlainTextResponse if format == "text" else HTMLResponse
        return kind("\n".join(parts), headers=headers)
