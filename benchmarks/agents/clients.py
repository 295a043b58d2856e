"""How each agent is pointed at a server, and which of its tools read a file.

docs/agents.md gives the same set-ups. What is added here turns off telemetry and updates, and lets
an agent run without a terminal.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Call = tuple[str, dict[str, Any]]  # a tool's name, and its arguments
Environment = dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Agent:
    package: str  # on npm
    set_up: Callable[[Path, str], Environment]  # takes its home folder and the server's address
    first: list[str]  # the command for a first turn, before the question
    later: list[str]
    read: Callable[[Path], Call]
    look: Callable[[Path], Call]  # at an image


def _write(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def _codex(home: Path, url: str) -> Environment:
    config = f"""
        model = "local"
        model_provider = "llamaprefix"
        check_for_update_on_startup = false
        analytics.enabled = false
        model_providers.llamaprefix = {{ name = "llamaprefix", base_url = "{url}/v1" }}
    """
    _write(home / ".codex/config.toml", config)
    return {}


def _claude_code(home: Path, url: str) -> Environment:
    quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    return {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none"} | quiet


def _opencode(home: Path, url: str) -> Environment:
    model = {"modalities": {"input": ["text", "image"], "output": ["text"]}}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}}
    config = {
        "model": "llamaprefix/local",
        "provider": {"llamaprefix": provider | {"models": {"local": model}}},
    }
    _write(
        home / ".config/opencode/opencode.json", config | {"autoupdate": False, "share": "disabled"}
    )
    return {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1"}


def _qwen_code(home: Path, url: str) -> Environment:
    model = {"generationConfig": {"modalities": {"image": True}}}
    quiet = {"privacy": {"usageStatisticsEnabled": False}, "general": {"enableAutoUpdate": False}}
    _write(home / ".qwen/settings.json", {"model": model} | quiet)
    return {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none", "OPENAI_MODEL": "local"}


def _pi(home: Path, url: str) -> Environment:
    provider = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": "none"}
    models = {"models": [{"id": "local", "input": ["text", "image"]}]}
    _write(home / ".pi/agent/models.json", {"providers": {"llamaprefix": provider | models}})
    return {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"}


def _tool(name: str, argument: str) -> Callable[[Path], Call]:
    return lambda path: (name, {argument: str(path)})


AGENTS = {
    "Codex": Agent(
        package="@openai/codex",
        set_up=_codex,
        first=["codex", "exec", "--skip-git-repo-check"],
        later=["codex", "exec", "resume", "--last", "--skip-git-repo-check"],
        read=lambda path: ("exec_command", {"cmd": f"cat {path}"}),
        look=_tool("view_image", "path"),
    ),
    "Claude Code": Agent(
        package="@anthropic-ai/claude-code",
        set_up=_claude_code,
        first=["claude", "--print"],
        later=["claude", "--continue", "--print"],
        read=_tool("Read", "file_path"),
        look=_tool("Read", "file_path"),
    ),
    "opencode": Agent(
        package="opencode-ai",
        set_up=_opencode,
        first=["opencode", "run"],
        later=["opencode", "run", "--continue"],
        read=_tool("read", "filePath"),
        look=_tool("read", "filePath"),
    ),
    "Qwen Code": Agent(
        package="@qwen-code/qwen-code",
        set_up=_qwen_code,
        first=["qwen", "--prompt"],
        later=["qwen", "--continue", "--prompt"],
        read=_tool("read_file", "file_path"),
        look=_tool("read_file", "file_path"),
    ),
    "pi": Agent(
        package="@mariozechner/pi-coding-agent",
        set_up=_pi,
        first=["pi", "--print"],
        later=["pi", "--continue", "--print"],
        read=_tool("read", "path"),
        look=_tool("read", "path"),
    ),
}
