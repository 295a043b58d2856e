"""Reading the files that the commands take: prompts, chats and templates."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from llamaprefix.engine.vocabulary import Vocabulary
from llamaprefix.replay.files import as_text, parse_json
from llamaprefix.replay.log import Logged, read_log

_JSON = (".json", ".jsonl", ".ndjson")


def read_text(path: Path) -> str:
    text = as_text(str(path), path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def read_entries(path: Path, *, as_system: bool) -> list[Logged]:
    """A text, or the chats of a JSON file. Raises `ValueError` with the place and the cause."""
    if path.suffix.lower() in _JSON:
        return list(read_log(path, transcripts=False))
    if as_system:
        chat = [{"role": "system", "content": read_text(path)}]
        return [Logged(str(path), chat, is_chat=True, given=chat)]
    return [Logged(str(path), read_text(path), is_chat=False)]


def read_object(option: str, text: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(option, text), dict):
        raise ValueError(f"{option} must be a JSON object")
    return value


def read_template(path: Path) -> str:
    """From a Jinja file, a tokenizer's or a processor's JSON, or another GGUF file."""
    if path.suffix.lower() == ".gguf":
        metadata, key = Vocabulary.from_file(path).metadata, "tokenizer.chat_template"
        return _template(
            path, {"default": metadata.get(key), "tool_use": metadata.get(f"{key}.tool_use")}
        )
    text = read_text(path)
    if path.suffix.lower() != ".json" and not text.lstrip().removeprefix("{").lstrip().startswith(
        '"'
    ):
        return _template(path, {"default": text})
    match parse_json(str(path), text):
        case str(source) | {"chat_template": str(source)}:
            return _template(path, {"default": source})
        case {"chat_template": list(named)} if all(isinstance(each, dict) for each in named):
            return _template(path, {str(each.get("name")): each.get("template") for each in named})
        case {"chat_template": dict(named)}:
            return _template(path, named)
    raise ValueError(f"{path} has no chat_template; look for chat_template.jinja beside it")


def _template(path: Path, named: dict[str, Any]) -> str:
    """Some models have a second template, for chats with tools."""
    usual, for_tools = named.get("default"), named.get("tool_use")
    if not isinstance(usual, str):
        raise ValueError(f"{path} has no default chat template")
    if "messages" not in usual:
        raise ValueError(
            f"{path} is no Jinja chat template, since it never uses `messages`; "
            "Ollama's templates are written in Go, and can't be used"
        )
    if not isinstance(for_tools, str):
        return usual
    first, second = (each.removesuffix("\n") for each in (for_tools, usual))
    return f"{{% if tools %}}{first}{{% else %}}{second}{{% endif %}}"
