"""Finding the prompt that a `Llama` makes of a chat or a text, without evaluating it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from llama_cpp.llama import Llama as StockLlama

from llamaprefix import forking
from llamaprefix.chat.options import ChatOptions
from llamaprefix.chat.prompter import Prompter
from llamaprefix.chat.render.formats import only_formats
from llamaprefix.chat.render.trimming import Messages
from llamaprefix.chat.renderer import Arguments
from llamaprefix.engine.projector import Projector
from llamaprefix.engine.vocabulary import Tokenize, Vocabulary
from llamaprefix.errors import PromptError

_INFILL = [0]  # upstream's stand-in for each of the three markers round a suffix
_loading = forking.fork_safe_lock(forking.Order.CACHE)


class Rendered(BaseException):
    """Carries a chat handler's prompt out of it. No handler catches a BaseException."""

    def __init__(self, prompt: str | list[int]) -> None:
        self.prompt = prompt


class NeedsContext(BaseException):
    """A chat handler that was only to be rendered went for the context."""


class PrompterHandler:
    """The part of `ChatHandler` that makes prompts. The projector stays with the model."""

    _options: ChatOptions
    _mmproj: str | None

    def prompter(self, llm: StockLlama, vocabulary: Vocabulary, tokenize: Tokenize) -> Prompter:
        projector = None
        if self._mmproj is not None:
            with _loading:
                known: dict[str, Projector] = vars(llm._model).setdefault("prefix_projectors", {})
                if self._mmproj not in known:
                    use = vocabulary.lifetime.use
                    known[self._mmproj] = use(Projector.load, llm, self._mmproj, use)
                projector = known[self._mmproj]
        return Prompter(vocabulary, tokenize, self._options, None, llm.chat_format, projector)


class HandlerFormatter:
    """Runs the chat handler of `llm` as far as its completion.

    Within `run`, the `_create_completion` of `llm` must raise `Rendered`.
    """

    def __init__(
        self, llm: StockLlama, vocabulary: Vocabulary, run: Callable[[Callable[[], Any]], Any]
    ) -> None:
        self.vocabulary = vocabulary
        self.runs_users_code = not (llm.chat_handler is None or only_formats(llm.chat_handler))
        self._llm = llm
        self._run = run

    def tokenize(self, text: bytes, add_bos: bool, special: bool) -> list[int]:
        ids: list[int] = self._run(partial(self._llm.tokenize, text, add_bos, special))
        return ids

    def tokens(self, messages: Messages, arguments: Arguments, n_ctx: int | None) -> object:
        llm, given = self._llm, {"messages": list(messages), **arguments}
        is_sandboxed = llm.chat_handler is None and llm.chat_format in llm._chat_handlers
        if not is_sandboxed:  # as a Jinja template is; other handlers may edit their arguments
            given = copy.deepcopy(given)
        try:
            with contextlib.suppress(NeedsContext):
                self._run(partial(StockLlama.create_chat_completion, llm, **given))
        except Rendered as rendered:
            return rendered.prompt
        raise PromptError("this chat handler evaluates its own prompt, so the cache never sees one")


def completion_tokens(
    llm: StockLlama, vocabulary: Vocabulary, prompt: str | list[int], suffix: str | None
) -> list[int]:
    """The prompt, with the special tokens that stock's `create_completion` puts round it."""
    if not isinstance(prompt, str):
        ids = list(prompt)
        if suffix is None:
            return ids
    else:
        ids = llm.tokenize(prompt.encode(), add_bos=False, special=suffix is None) if prompt else []
    if suffix is not None:
        before, after = _INFILL + ids, _INFILL + _suffix_tokens(llm, suffix)
        ids = (after + before if llm.spm_infill else before + after) + _INFILL
    return [*vocabulary.opening, *ids, *vocabulary.closing]


def _suffix_tokens(llm: StockLlama, suffix: str) -> list[int]:
    """Stock gets rid of a leading space by tokenizing the suffix behind a symbol."""
    if suffix and llm.metadata.get("tokenizer.ggml.add_space_prefix", "true") == "true":
        return llm.tokenize(f"☺{suffix}".encode(), add_bos=False)[2:]
    return llm.tokenize(suffix.encode(), add_bos=False) if suffix else []
