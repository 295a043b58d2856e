"""`llamaprefix serve`: an OpenAI-compatible server."""

from __future__ import annotations

import os
import signal
import socket
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from llamaprefix.cli.options import KeyType, ModelPath, known_format
from llamaprefix.cli.output import failing_as, needing_extra, notes, printable
from llamaprefix.config import CacheConfig, parse_size
from llamaprefix.dropin.llama import Llama

_LEAST_BODY, _TOKEN_BYTES = 256 * 1024, 64
_GRACE_SECONDS = 300  # for running requests, after a signal


def _option(panel: str, meaning: str | None = None, **settings: Any) -> Any:
    return typer.Option(help=meaning, rich_help_panel=panel, **settings)


def serve(
    model: ModelPath,
    host: Annotated[str, _option("Server")] = "127.0.0.1",
    port: Annotated[int, _option("Server", "0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        list[str] | None,
        _option("Server", "Repeat it for each client.", envvar="LLAMAPREFIX_API_KEYS"),
    ] = None,
    metrics_key: Annotated[
        str | None, _option("Server", "Sees all metrics.", envvar="LLAMAPREFIX_METRICS_KEY")
    ] = None,
    max_body: Annotated[
        str | None, _option("Server", "A larger body gets 413. Default: by --n-ctx.")
    ] = None,
    max_queue: Annotated[
        int, _option("Server", "With so many in flight, a request gets 429.", min=1)
    ] = 128,
    n_ctx: Annotated[int, _option("Model", "The most tokens in one request.", min=1)] = 8192,
    n_threads: Annotated[
        int | None, _option("Model", "Default: by the cores.", min=1, max=512)
    ] = None,
    n_batch: Annotated[int, _option("Model", min=1)] = 512,
    n_gpu_layers: Annotated[int, _option("Model", "-1 is all.", min=-1)] = -1,
    flash_attn: Annotated[bool, _option("Model")] = True,
    chat_format: Annotated[str | None, _option("Model", "Default: the model's template.")] = None,
    type_k: Annotated[KeyType, _option("Model", case_sensitive=False)] = KeyType.F16,
    type_v: Annotated[KeyType, _option("Model", case_sensitive=False)] = KeyType.F16,
    lora_path: Annotated[Path | None, _option("Model", exists=True, dir_okay=False)] = None,
    lora_scale: Annotated[float, _option("Model")] = 1.0,
    pool_tokens: Annotated[
        int | None, _option("Cache", "Cells for all running requests. Default: --n-ctx.")
    ] = None,
    parallel: Annotated[int | None, _option("Cache", "The most requests in one batch.")] = None,
    ram: Annotated[str, _option("Cache")] = "2GiB",
    directory: Annotated[Path | None, _option("Cache", "Keeps the cache across restarts.")] = None,
    disk: Annotated[str, _option("Cache")] = "20GiB",
    shift: Annotated[bool, _option("Cache")] = False,
    trim: Annotated[bool, _option("Cache", "Drop the oldest messages of a full chat.")] = False,
    deterministic: Annotated[bool, _option("Cache")] = False,
) -> None:
    """Serve a model over OpenAI's API."""
    with needing_extra("server"):
        import uvicorn

        from llamaprefix.serve.app import make_app
        from llamaprefix.serve.gate import LOCAL_HOSTS, Rules
        from llamaprefix.serve.service import LocalService

    with failing_as("can't serve"):
        rules = Rules(
            api_keys=tuple(api_key or ()),
            metrics_key=metrics_key,
            max_body=parse_size("--max-body", max_body or max(_LEAST_BODY, _TOKEN_BYTES * n_ctx)),
            max_queue=max_queue,
            is_local=host in LOCAL_HOSTS,
        )
        cores = os.cpu_count() or 1
        settings: dict[str, Any] = {
            "n_ctx": n_ctx,
            "n_threads": n_threads or max(min(cores, 4), cores // 2),
            "n_threads_batch": n_threads or cores,
            "n_batch": n_batch,
            "n_gpu_layers": 0 if deterministic else n_gpu_layers,
            "flash_attn": flash_attn,
            "chat_format": known_format(chat_format),
            "type_k": type_k.number,
            "type_v": type_v.number,
            "lora_path": lora_path and str(lora_path),
            "lora_scale": lora_scale,
            "verbose": False,
            "prefix_cache": CacheConfig(
                pool_tokens=pool_tokens,
                parallel=parallel,
                ram=ram,
                directory=directory,
                disk=disk,
                shift=shift,
                overflow="trim" if trim else "error",
                deterministic=deterministic,
            ),
        }
        listener = _listen(host, port)
        llm = Llama(model, **settings)
        app = make_app(LocalService(llm, len(rules.api_keys)), rules)

    # uvicorn finishes the running requests and then raises the signal again, for this handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with closing(llm):
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}/v1"
        notes.print(f"Serving {printable(model.stem)} at {printable(url)}", soft_wrap=True)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS)
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use costs no loading time."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
