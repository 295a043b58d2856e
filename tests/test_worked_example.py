"""The worked example of docs/architecture.md, run on the real engine."""

import contextlib
from pathlib import Path

from tests.support import wrapped

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
STEPS = {
    "Ann starts a chat": "sys:ann",
    "Bob starts one": "sys:bob",
    "Ann goes on": "sys:ann!hi",
    "Bob is forgotten": None,
}
SAYS = {"logit_bias": {ord("!"): 100}, "max_tokens": 1}


@contextlib.contextmanager
def engine_calls():
    calls = []

    def decode(real, ctx, batch):
        tokens = bytes(batch.token[: batch.n_tokens]).decode()
        calls.append(f"decode {tokens!r} in sequence {batch.seq_id[0][0]}")
        return real(ctx, batch)

    def noting(name):
        def note(real, memory, *arguments):
            calls.append(f"{name}{arguments}")
            return real(memory, *arguments)

        return wrapped(f"llama_memory_{name}", note)

    with wrapped("llama_decode", decode), noting("seq_cp"), noting("seq_rm"):
        yield calls


def tree(span):
    children = sorted(span.children.values(), key=lambda child: child.key)
    below = f"({' | '.join(map(tree, children))})" if children else ""
    return f"{bytes(span.tokens.tolist()).decode()} {below}".strip()


def table(cells):
    rows = {
        "token": [chr(cell.token) for cell in cells],
        "position": [cell.position for cell in cells],
        "sequences": [",".join(map(str, sorted(cell.sequences))) for cell in cells],
    }
    return [f"{name:11}{''.join(f'{v:<4}' for v in row)}".rstrip() for name, row in rows.items()]


def test_the_worked_example_is_what_happens(load):
    llm, lines = load(flash_attn=True), []
    for number, (title, prompt) in enumerate(STEPS.items(), 1):
        with engine_calls() as calls:
            llm(prompt, **SAYS) if prompt else llm.prefix_cache.forget("sys:b")
        (top,) = llm._prefix_frames.backend.manager.state.tree.roots[""].children.values()
        lines += ["", f"{number}. {title}{f': {prompt!r}' if prompt else ''}"]
        lines += [f"calls      {'; '.join(calls)}", f"tree       {tree(top)}"]
        lines += table(llm.prefix_cache.cells())
    example = "\n".join(lines).strip()
    assert example in PAGE.read_text("utf-8"), example
