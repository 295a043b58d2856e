"""Log probabilities, echoes, several choices, drafts and lookahead, over HTTP."""

import numpy as np
import pytest

from llamaprefix import Llama
from llamaprefix.testing import tiny_model
from tests.serve.process import serving
from tests.support import EOS, QUIET, Stock, cold, text, until, user, words

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # Completions is
NO_END = {"logit_bias": {str(EOS): -99}}


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.fixture(scope="module")
def oracle():
    llm = Llama(tiny_model(), flash_attn=True, **QUIET)
    yield lambda tokens: Stock.logits_to_logprobs(cold(llm, tokens))
    llm.close()


def complete(server, prompt, **arguments):
    return server.client().completions.create(model="any", prompt=prompt, **arguments)


def chat(server, content, **arguments):
    create = server.client().chat.completions.create
    return create(model="any", messages=[user(content)], **arguments)


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_a_completions_logprobs_equal_cold(server, oracle, echo, stream):
    prompt = words(1, 40)
    reply = complete(server, prompt, max_tokens=6, logprobs=3, echo=echo, stream=stream, **NO_END)
    parts = [each.choices[0] for each in (reply if stream else [reply])]
    found = {
        name: [v for p in parts for v in getattr(p.logprobs, name)]
        for name in vars(parts[0].logprobs)
    }
    whole = ("" if echo else prompt) + "".join(part.text for part in parts)
    first, rows = 0 if echo else 40, oracle(whole.encode())
    assert whole.startswith(prompt) and found["tokens"] == list(whole[first:])
    assert found["text_offset"] == list(range(first, 46))
    for at, value, top in zip(
        range(first, 46), found["token_logprobs"], found["top_logprobs"], strict=True
    ):
        if at == 0:
            assert value is top is None
            continue
        assert value == top[whole[at]] == pytest.approx(rows[at - 1, ord(whole[at])], abs=0.01)
        assert list(top.values())[:3] == pytest.approx(np.sort(rows[at - 1])[:-4:-1], abs=0.01)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chats_logprobs_are_those_of_the_text_before_a_stop(server, oracle, stream):
    arguments = {"max_tokens": 12, "temperature": 0, **NO_END}
    whole = chat(server, "Hi", **arguments).choices[0].message.content
    reply = chat(
        server, "Hi", logprobs=True, top_logprobs=2, stop=whole[8:], stream=stream, **arguments
    )
    parts = [each.choices[0].logprobs for each in (reply if stream else [reply])]
    entries = [entry for part in parts if part for entry in part.content]
    assert "".join(each.token for each in entries) == whole[:8]
    rows = oracle([257, *b"user\nHi", 258, 10, 257, *b"assistant\n", *whole[:7].encode()])[-8:]
    for entry, row in zip(entries, rows, strict=True):
        assert entry.logprob == pytest.approx(row[entry.bytes[0]], abs=0.01)
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(
            np.sort(row)[:-3:-1], abs=0.01
        )


def test_a_token_that_is_no_character_is_named_by_its_bytes(server):
    reply = complete(server, [65, 0xE8], max_tokens=0, logprobs=0, echo=True)
    assert reply.choices[0].logprobs.tokens == ["A", "bytes:\\xe8"]


def test_prompts_that_are_scored_in_turn_decode_only_what_is_new(server, oracle):
    salted = {"max_tokens": 0, "echo": True, "logprobs": 1, "extra_body": {"cache_salt": "few"}}
    prompts = [text(number % 2, 300) + text(number, 10) for number in range(6)]
    replies = [complete(server, prompt, **salted) for prompt in prompts]
    assert [each.usage.prompt_tokens_details.cached_tokens for each in replies] == [0, 0] + [
        299
    ] * 4
    assert (replies[-1].usage.completion_tokens, replies[-1].choices[0].finish_reason) == (
        0,
        "length",
    )
    expected = oracle(prompts[-1])[np.arange(309), prompts[-1][1:]]
    np.testing.assert_allclose(
        replies[-1].choices[0].logprobs.token_logprobs[1:], expected, atol=0.01
    )
    other = complete(server, prompts[0], **salted | {"extra_body": {"cache_salt": "other"}})
    server.send("/cache/forget", {"prompt": prompts[0][:5], "cache_salt": "few"})
    forgotten = complete(server, prompts[0], **salted)
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (other, forgotten)] == [0, 0]


@pytest.mark.parametrize("scored", [{}, {"echo": True, "logprobs": 1}], ids=["plain", "scored"])
def test_several_prompts_and_samples_come_in_order_with_one_prefill_each(server, scored):
    prompts, arguments = (
        [words(seed + len(scored), 300) for seed in (10, 20)],
        {"max_tokens": 5, **NO_END, **scored},
    )
    before = server.metric("cache_decoded_tokens_total")
    reply = complete(server, prompts, n=3, seed=7, temperature=1.5, **arguments)
    assert server.metric("cache_decoded_tokens_total") - before <= 2 * (300 + 5)
    alone = [
        complete(server, p, seed=7 + n, temperature=1.5, **arguments)
        for p in prompts
        for n in range(3)
    ]
    assert [(c.index, c.text) for c in reply.choices] == [
        (n, r.choices[0].text) for n, r in enumerate(alone)
    ]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (600, 30, 630)
    assert usage.prompt_tokens_details.cached_tokens == 0


def test_a_stream_of_several_choices_is_one_stream(server):
    arguments = {"n": 3, "seed": 1, "temperature": 1.5, "max_tokens": 8, **NO_END}
    *chunks, last = chat(
        server, "Hi", stream=True, stream_options={"include_usage": True}, **arguments
    )
    texts = [""] * 3
    for (choice,) in (chunk.choices for chunk in chunks):
        texts[choice.index] += choice.delta.content or ""
    assert texts == [choice.message.content for choice in chat(server, "Hi", **arguments).choices]
    assert len(set(texts)) == 3 and len({chunk.id for chunk in (*chunks, last)}) == 1
    assert (last.choices, last.usage.completion_tokens) == ([], 24)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": ["a"] * 65, "n": 2}, "at most 128"),
        ({"prompt": ["a", "b" * 9000]}, "exceed context window"),
        ({"prompt": [], "max_tokens": 0}, "empty"),
        ({"prompt": [999], "echo": True}, "out of range"),
        ({"prompt": "a", "logprobs": 21}, "logprobs"),
    ],
)
def test_a_bad_request_for_scores_is_named(server, fields, cause):
    status, reply = server.send("/v1/completions", fields)
    assert status == 400 and cause in reply["error"]["message"]


def test_lookahead_is_on_and_shows_in_the_metrics(server):
    messages, body = [user(words(30, 50))], {"max_tokens": 5, "cache_salt": "ahead", **NO_END}
    reply = server.send("/v1/chat/completions", {"messages": messages, **body})[1]
    following = {"messages": [*messages, reply["choices"][0]["message"], user("More")], **body}
    until(lambda: server.send("/cache/lookup", following)[1]["decoded_tokens"] == len("More") + 13)
    assert server.metric("cache_lookahead_tokens_total") >= 9
    assert "completion_tokens_details" not in reply["usage"]
