"""Arguments that several commands share."""

from __future__ import annotations

from enum import Enum
from typing import Annotated

import llama_cpp
import typer

MODEL_HELP = "A GGUF file, or OWNER/REPO[:QUANT] on the Hugging Face Hub."
ModelName = Annotated[str, typer.Argument(help=MODEL_HELP)]
ApiKeys = Annotated[
    list[str] | None,
    typer.Option(
        help="Repeat it for each client.", envvar="LLAMAPREFIX_API_KEYS", rich_help_panel="Keys"
    ),
]
Tenants = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=KEY",
        help="A key whose data belongs to a name, and so outlives the key.",
        envvar="LLAMAPREFIX_TENANTS",
        rich_help_panel="Keys",
    ),
]


class KeyType(Enum):
    F16 = "f16"
    Q8_0 = "q8_0"
    Q4_0 = "q4_0"

    @property
    def number(self) -> int:
        return int(getattr(llama_cpp, f"GGML_TYPE_{self.name}"))
