"""A one-layer model that says what it is told, for testing an agent on the real engine.

Each reply is cut into pieces that occur nowhere else, and each piece is a token whose embedding
points at the next. Each cue is a token too. The one attention head looks for the cue of the highest
rank, and points at the first piece of its reply.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np

from llamaprefix.errors import ConfigError
from llamaprefix.testing.files import add_tensors, cached_gguf, tiny_name
from llamaprefix.testing.layers import CONV, HEAD, RANK, STATE, Tensors
from llamaprefix.testing.vocabulary import EOS, TOKENS, add_vocabulary, spelling

_MOST_PIECES, _SHORTEST_PIECE = 500, 4
_TRAINED = 131_072  # a coding agent's prompt takes a token for each of its bytes
_CUE_SCORE = 25.0  # of attention's score, from one cue to the next; it outweighs a full context
_WITH_TOOLS = r"""
{%- if tools %}{{ '<|im_start|>system\nYou can call these tools:' }}
    {%- for tool in tools %}{{ '\n' ~ tool.function | tojson }}{% endfor %}{{ '<|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' }}
    {%- if m.reasoning_content %}{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}
    {%- endif %}{{ m.content or '' }}
    {%- for call in m.tool_calls or () %}{{ '\n' if m.content or not loop.first }}
        {{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
        {{- call.function.arguments | tojson ~ '}\n</tool_call>' }}
    {%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


def scripted_model(
    replies: str | Mapping[str, str],
    *,
    chat_template: str = _WITH_TOOLS,
    control: Sequence[str] = (),
    eos: str = EOS,
    hybrid: bool = False,
) -> Path:
    """The path of a model that gives one reply to every prompt, or a reply for each cue.

    Of the cues that occur in a prompt, the last in `replies` counts, and "" occurs in any. The
    texts in `control`, and `eos`, are control tokens, as the markers of a real model are. A
    `hybrid` model has a recurrent layer as well, which changes nothing but its kind of memory.
    """
    script = {"": ""} | ({"": replies} if isinstance(replies, str) else dict(replies))
    cues, markers = list(script)[1:], [*control, eos]
    if len(cues) > HEAD or any(len(text) < 3 for text in (*cues, *markers)):
        raise ConfigError(f"give at most {HEAD} cues, and 3 characters to each cue and marker")

    def fill(out: gguf.GGUFWriter) -> None:
        tokens = TOKENS | dict.fromkeys(markers, gguf.TokenType.CONTROL)
        chains = _cut(list(script.values()), [*cues, *control], chat_template)
        for text in (*cues, *(piece for chain in chains for piece in chain)):
            is_byte = len(text) == 1
            kind = gguf.TokenType.NORMAL if is_byte else gguf.TokenType.USER_DEFINED
            tokens.setdefault(spelling(text) if is_byte else text, kind)
        ids = {text: token for token, text in enumerate(tokens)}
        spoken = [[ids[spelling(p) if len(p) == 1 else p] for p in chain] for chain in chains]
        tensors = _weights(len(ids), [ids[cue] for cue in cues], spoken, ids[eos])
        width = len(tensors["output_norm.weight"])
        if hybrid:
            tensors |= _idle_recurrent_layer(out, width)
        out.add_context_length(_TRAINED)
        out.add_embedding_length(width)
        out.add_block_count(1 + hybrid)
        out.add_feed_forward_length(HEAD)
        out.add_head_count(1)
        out.add_key_length(HEAD)
        out.add_value_length(HEAD)
        out.add_rope_freq_base(1e12)  # so that the head's last dimension doesn't turn
        out.add_layer_norm_rms_eps(1e-9)
        add_vocabulary(out, chat_template, tokens, eos)
        add_tensors(out, tensors)

    name = tiny_name("scripted", script, chat_template, markers, hybrid, _TRAINED)
    return cached_gguf(name, "granitehybrid" if hybrid else "llama", fill)


def _idle_recurrent_layer(out: gguf.GGUFWriter, width: int) -> Tensors:
    """A Mamba-2 layer of zeros, after the attention."""
    inner, mixed = 2 * width, 2 * width + 2 * STATE
    out.add_head_count_kv([1, 0])
    out.add_ssm_conv_kernel(CONV)
    out.add_ssm_inner_size(inner)
    out.add_ssm_state_size(STATE)
    out.add_ssm_time_step_rank(RANK)
    out.add_ssm_group_count(1)
    shapes = {
        "ssm_in.weight": (inner + mixed + RANK, width),
        "ssm_conv1d.weight": (mixed, CONV),
        "ssm_conv1d.bias": (mixed,),
        "ssm_dt.bias": (RANK,),
        "ssm_a": (RANK, 1),
        "ssm_d": (RANK, 1),
        "ssm_norm.weight": (1, inner),
        "ssm_out.weight": (width, inner),
        **dict.fromkeys(("attn_norm.weight", "ffn_norm.weight"), (width,)),
        **dict.fromkeys(("ffn_gate.weight", "ffn_up.weight"), (HEAD, width)),
        "ffn_down.weight": (width, HEAD),
    }
    return {f"blk.1.{name}": np.zeros(shape) for name, shape in shapes.items()}


def _cut(replies: list[str], whole: Collection[str], template: str) -> list[list[str]]:
    """The pieces of each reply, no two alike. A text in `whole` is a piece where it first occurs.

    A piece that occurs only once is tokenized as it was said, so the next turn hits.
    """
    distinct = list(dict.fromkeys(replies))
    everything = "\0".join([*distinct, template.replace(r"\n", "\n")])
    shortest = max(_SHORTEST_PIECE, sum(map(len, distinct)) // _MOST_PIECES)
    unit = "|".join([*map(re.escape, sorted(whole, key=len, reverse=True)), "."])
    used: set[str] = set()
    chains = {}
    for reply in distinct:
        pieces: list[str] = []
        piece = ""
        for text in [*re.findall(unit, reply, re.DOTALL), ""]:
            is_marker = text in whole and text not in used
            if piece and (is_marker or not text):
                while pieces and pieces[-1] not in whole and everything.count(piece) > 1:
                    piece = pieces.pop() + piece
                while pieces and piece in used:
                    piece = pieces.pop() + piece
                pieces, piece = [*pieces, piece], ""
            piece += text
            if is_marker or (len(piece) >= shortest and everything.count(piece) == 1):
                pieces, piece = [*pieces, piece], ""
            used.update(pieces[-2:])
        chains[reply] = pieces
    if len({piece for each in chains.values() for piece in each}) < sum(map(len, chains.values())):
        raise ConfigError("the replies are too much alike to be told apart; reword one")
    return [chains[reply] for reply in replies]


def _weights(n_vocab: int, cues: list[int], replies: list[list[int]], eos: int) -> Tensors:
    """`replies` has the one for no cue first.

    The residual has a constant, then the token's place in the script, then its rank as a cue, and
    then the rank of the cue that attention found. An embedding is 1 in each of the first three.
    """
    nexts = {a: b for reply in replies for a, b in zip(reply, [*reply[1:], eos], strict=False)}
    places, ranks = 1, 2 + len(nexts)
    found = ranks + 1 + len(cues)
    width = -(-(found + len(cues)) // HEAD) * HEAD
    embedding, head = np.zeros((2, n_vocab, width))
    query, key, value, unused = np.zeros((4, HEAD, width))
    output = np.zeros((width, HEAD))
    unit = (3 / width) ** 0.5  # undoes the norm

    embedding[:, [0, places, ranks]] = 1
    for place, (token, following) in enumerate(nexts.items(), places + 1):
        embedding[token, [places, place]] = 0, 1
        head[following, place] = 200 * unit
    firsts = [reply[0] if reply else eos for reply in replies]
    head[firsts[0], 0] = 50 * unit
    query[-1, 0] = HEAD**0.5 * unit
    for rank, cue in enumerate(cues):
        embedding[cue, [ranks, ranks + 1 + rank]] = 0, 1
        key[-1, ranks + 1 + rank] = _CUE_SCORE * (rank + 1) * unit
        value[rank, ranks + 1 + rank] = unit
        output[found + rank, rank] = 1
        head[firsts[rank + 1], found + rank] = 100 * unit

    block = {"attn_q": query, "attn_k": key, "attn_v": value, "attn_output": output}
    block |= {"ffn_gate": unused, "ffn_up": unused, "ffn_down": unused.T}
    block |= dict.fromkeys(("attn_norm", "ffn_norm"), np.ones(width))
    ends = {"token_embd": embedding, "output": head, "output_norm": np.ones(width)}
    named = ends | {f"blk.0.{name}": weight for name, weight in block.items()}
    return {f"{name}.weight": weight for name, weight in named.items()}
