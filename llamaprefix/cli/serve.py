"""`llamaprefix serve`: a server for OpenAI's and Anthropic's clients."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llamaprefix.chat.options import ChatOptions
from llamaprefix.cli import hub
from llamaprefix.cli.options import MODEL_HELP, ApiKeys, KeyType, Tenants
from llamaprefix.cli.output import failing_as, needing_extra, notes, printable
from llamaprefix.cli.prompt_files import read_entries, read_object, read_template
from llamaprefix.config import as_config, parse_size
from llamaprefix.engine import devices
from llamaprefix.model.sizing import AGENT_CONTEXT
from llamaprefix.serve.protocols.bodies import Sampling
from llamaprefix.serve.query import Query
from llamaprefix.serve.settings import MAX_BODY, MAX_QUEUE, Defaults, Settings
from llamaprefix.serve.tenants import tenants_by_digest

if TYPE_CHECKING:
    from llamaprefix.serve.service import Service


_DEFAULTS = "Defaults for requests"
_LINGER_SECONDS = 5  # after a device is lost, for errors to go out and health checks to see it


def _option(panel: str, meaning: str | None = None, **settings: Any) -> Any:
    return typer.Option(help=meaning, rich_help_panel=panel, **settings)


def serve(
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Default: SmolLM2.")] = None,
    host: Annotated[str, _option("Server")] = "127.0.0.1",
    port: Annotated[int, _option("Server", "0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: ApiKeys = None,
    tenant: Tenants = None,
    metrics_key: Annotated[
        str | None,
        _option(
            "Keys", "Sees all metrics, and the page without text.", envvar="LLAMAPREFIX_METRICS_KEY"
        ),
    ] = None,
    allow_keyless: Annotated[
        bool, _option("Keys", "Without keys, listen beyond loopback: anyone may read every chat.")
    ] = False,
    share_users: Annotated[
        bool, _option("Keys", "End users whom requests name share their key's namespace.")
    ] = False,
    max_body: Annotated[str, _option("Server", "A larger body gets 413.")] = f"{MAX_BODY >> 20}MiB",
    max_queue: Annotated[
        int, _option("Server", "With so many in flight, a request gets 429.", min=1)
    ] = MAX_QUEUE,
    cors_origin: Annotated[
        list[str] | None, _option("Server", "Repeat it for each site whose pages may call.")
    ] = None,
    log_requests: Annotated[bool, _option("Server", "A line for each, without its text.")] = True,
    alias: Annotated[str | None, _option("Model", "Its name. Default: the file's.")] = None,
    n_ctx: Annotated[
        int | None,
        _option("Model", "The most tokens in one request. Default: by free memory.", min=1),
    ] = None,
    n_threads: Annotated[
        int | None, _option("Model", "Default: by the cores.", min=1, max=512)
    ] = None,
    n_batch: Annotated[int | None, _option("Model", "Default: by the device.", min=1)] = None,
    n_gpu_layers: Annotated[int | None, _option("Model", "Default: all that fit.", min=-1)] = None,
    flash_attn: Annotated[bool | None, _option("Model", "Default: yes.")] = None,
    swa_full: Annotated[
        bool | None, _option("Model", "Keep a sliding window's old cells. Default: no.")
    ] = None,
    mmproj: Annotated[
        Path | None, _option("Model", "Its projector, for images.", exists=True, dir_okay=False)
    ] = None,
    chat_format: Annotated[str | None, _option("Model", "Default: the model's template.")] = None,
    chat_template_file: Annotated[
        Path | None,
        _option("Model", "A template, or a file that has one.", exists=True, dir_okay=False),
    ] = None,
    type_k: Annotated[KeyType, _option("Model", case_sensitive=False)] = KeyType.F16,
    type_v: Annotated[KeyType, _option("Model", case_sensitive=False)] = KeyType.F16,
    lora_path: Annotated[Path | None, _option("Model", exists=True, dir_okay=False)] = None,
    lora_scale: Annotated[float, _option("Model")] = 1.0,
    chat_template_kwargs: Annotated[
        str, _option(_DEFAULTS, "A JSON object of arguments for the template.")
    ] = "{}",
    temperature: Annotated[float | None, _option(_DEFAULTS, min=0, max=2)] = None,
    top_k: Annotated[int | None, _option(_DEFAULTS, min=0, max=2**31 - 1)] = None,
    top_p: Annotated[float | None, _option(_DEFAULTS, min=0, max=1)] = None,
    min_p: Annotated[float | None, _option(_DEFAULTS, min=0, max=1)] = None,
    presence_penalty: Annotated[float | None, _option(_DEFAULTS, min=-2, max=2)] = None,
    repeat_penalty: Annotated[float | None, _option(_DEFAULTS, min=0.1, max=10)] = None,
    max_tokens: Annotated[int | None, _option(_DEFAULTS, min=1)] = None,
    pool_tokens: Annotated[
        int | None, _option("Cache", "Cells for all running requests. Default: by free memory.")
    ] = None,
    parallel: Annotated[int | None, _option("Cache", "The most requests in one batch.")] = None,
    ram: Annotated[str, _option("Cache")] = "2GiB",
    directory: Annotated[Path | None, _option("Cache", "Keeps the cache across restarts.")] = None,
    disk: Annotated[str, _option("Cache")] = "20GiB",
    ttl: Annotated[
        float | None, _option("Cache", "Delete state that is unused for so many seconds.")
    ] = None,
    shared_prompt: Annotated[
        list[Path] | None,
        _option(
            "Cache",
            "A system prompt, or chats with tools, to pin for all.",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    shift: Annotated[
        bool, _option("Cache", "After an edit, reuse the rest of that chat. Approximate.")
    ] = False,
    shift_across_chats: Annotated[
        bool, _option("Cache", "Also reuse text of the namespace's other chats. Approximate.")
    ] = False,
    trim: Annotated[bool, _option("Cache", "Drop the oldest messages of a full chat.")] = False,
    deterministic: Annotated[bool, _option("Cache")] = False,
    draft: Annotated[bool, _option("Cache", "Guess a reply's tokens from cached text.")] = True,
    lookahead: Annotated[bool, _option("Cache", "Decode a chat's next turn while idle.")] = True,
    replicas: Annotated[int | None, _option("Ray", "Each has its own --ram.", min=1)] = None,
    ray_address: Annotated[str | None, _option("Ray", "Default: start a local Ray.")] = None,
    gpus_per_replica: Annotated[float, _option("Ray", min=0)] = 0,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    import uvicorn

    from llamaprefix.serve.http.app import make_app
    from llamaprefix.serve.http.gate import GRACE_SECONDS, Rules, is_loopback

    # uvicorn finishes the running requests and then raises the signal again, for this handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack, failing_as("can't serve"):
        llama = {
            "n_ctx": n_ctx,
            "n_threads": n_threads or (1 if ray_address else None),  # what a replica reserves
            "n_batch": n_batch,
            "n_gpu_layers": n_gpu_layers,
            "flash_attn": flash_attn,
            "swa_full": swa_full,
            "type_k": type_k.number,
            "type_v": type_v.number,
            "lora_path": lora_path and str(lora_path.absolute()),
            "lora_scale": lora_scale,
        }
        cache = {
            "pool_tokens": pool_tokens,
            "parallel": parallel,
            "ram": ram,
            "directory": directory and directory.absolute(),
            "disk": disk,
            "ttl": ttl,
            "shift": "across_chats" if shift_across_chats else shift,
            "overflow": "trim" if trim else "error",
            "deterministic": deterministic,
            "draft": draft,
            "lookahead": lookahead,
        }
        as_config(cache)  # before a download
        tenants = tenants_by_digest(api_key or (), tenant or ())
        if not (tenants or allow_keyless or is_loopback(host)):
            raise ValueError(
                f"without keys, anyone who reaches {host!r} could read every chat; "
                "give --api-key, or --allow-keyless"
            )
        sampling = Sampling(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            presence_penalty=presence_penalty,
            repeat_penalty=repeat_penalty,
            max_tokens=max_tokens,
        )
        if chat_format and chat_template_file:
            raise ValueError("give --chat-format or --chat-template-file, not both")
        defaults = Defaults(
            alias=alias,
            chat_format=chat_format,
            chat_template=read_template(chat_template_file) if chat_template_file else None,
            template_kwargs=read_object("--chat-template-kwargs", chat_template_kwargs),
            sampling=sampling.sampling(),
            shared=tuple(each for path in shared_prompt or () for each in _shared(path)),
        )
        rules = Rules(
            tenants=tenants,
            metrics_key=metrics_key,
            max_body=parse_size("--max-body", max_body),
            max_queue=max_queue,
            cors_origins=tuple(origin.rstrip("/").lower() for origin in cors_origin or ()),
            is_local=is_loopback(host),
            share_users=share_users,
        )
        listener = stack.enter_context(_listen(host, port))
        files = hub.find(model) if model else hub.ModelFiles(hub.demo_model())
        if projector := mmproj or files.mmproj:
            defaults = replace(defaults, mmproj=str(projector.absolute()))
        n_tenants = len(set(tenants.values()))
        settings = Settings(
            str(files.model.absolute()), llama, cache, n_tenants, replicas or 1, defaults
        )
        if replicas or ray_address:
            service = _on_ray(stack, settings, ray_address, replicas or 1, gpus_per_replica)
        else:
            service = _in_process(stack, settings)
        if service.lack_of_tools:
            cure = "a request with tools will be refused. --chat-template-file can give it another"
            notes.print(f"Note: {service.lack_of_tools}, so {cure}.", soft_wrap=True)
        if log_requests:
            _show_request_log()
        _greet(service, listener, has_keys=bool(tenants))
        app = make_app(service, rules)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=GRACE_SECONDS)
        uvicorn.Server(config).run([listener])


def _greet(service: Service, listener: socket.socket, *, has_keys: bool) -> None:
    host, port, *_ = listener.getsockname()
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = "YOUR_KEY" if has_keys else "none"
    n_ctx = asyncio.run(service.n_ctx())
    limit = f"A request may have {n_ctx:,} tokens with its reply; --n-ctx sets that."
    lines = [
        *dict.fromkeys(asyncio.run(service.settings())),
        limit + " Coding agents need more." * (n_ctx < AGENT_CONTEXT // 2),
        f"For OpenAI's clients:    export OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY={key}",
        f"For Anthropic's clients: export ANTHROPIC_BASE_URL={url} ANTHROPIC_AUTH_TOKEN={key}",
        f"Serving {service.model} at {url}/v1, with an overview of the cache at {url}/cache",
    ]
    notes.print("\n".join(map(printable, lines)), soft_wrap=True)


def _shared(path: Path) -> Iterator[Query]:
    for entry in read_entries(path, as_system=True):
        if entry.refusal or not entry.is_chat:
            raise ValueError(f"{entry.place}: {entry.refusal or 'it must be a chat, not a prompt'}")
        options = ChatOptions(template_kwargs=entry.options.template_kwargs)
        yield Query(messages=entry.prompt, tools=entry.tools, options=options)


def _show_request_log() -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("llamaprefix.requests")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def _in_process(stack: ExitStack, settings: Settings) -> Service:
    from llamaprefix.serve.service import LocalService

    model = stack.enter_context(closing(settings.load()))

    def tell_and_linger(cause: str) -> None:
        logging.getLogger("llamaprefix").error("llama.cpp is ending the process: %s", cause)
        model.note_abort("the server's device has failed, and it is stopping")
        time.sleep(_LINGER_SECONDS)

    if model.settings.gpu_layers:
        devices.before_abort(tell_and_linger)
    return LocalService(model, settings)


def _on_ray(
    stack: ExitStack, settings: Settings, address: str | None, replicas: int, gpus: float
) -> Service:
    with needing_extra("ray"):
        from llamaprefix.serve.ray import cluster

    on_signal = signal.getsignal(signal.SIGTERM)
    cpus = replicas * (settings.llama["n_threads"] or 1)
    stack.enter_context(cluster.local_or_joined(address, cpus, replicas * gpus))
    signal.signal(signal.SIGTERM, on_signal)  # Ray has set its own
    if not gpus and (unused := cluster.count_gpus()):
        cure = "--gpus-per-replica gives them a share"
        notes.print(
            f"Note: the replicas use none of Ray's {unused:g} GPUs. {cure}.", soft_wrap=True
        )
    return stack.enter_context(cluster.deployed(settings, replicas, gpus))


def _listen(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use costs no loading time."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
