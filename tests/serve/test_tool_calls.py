import json

import pytest

from llamaprefix.serve import tool_calls

CALL = '{"name": "f", "arguments": {"a": "<b>"}}'


@pytest.mark.parametrize(
    ("written", "content", "count"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>", "", 1),
        (f"Wait.<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}", "Wait.", 2),
        (CALL.replace("arguments", "parameters"), "", 1),
        *(
            (written, written, 0)
            for written in (
                "1 < 2, and <tool",
                '{"city": "Oslo"}',
                " ",
                "So <tool_call>{",
                CALL.replace('"f"', '"unknown"'),
                CALL.replace('"f"', "[]"),
            )
        ),
    ],
)
@pytest.mark.parametrize("size", [1, 7])
def test_a_stream_and_a_whole_reply_have_the_same_text_and_calls(written, content, count, size):
    whole = {"choices": [{"message": {"content": written}, "finish_reason": "stop"}]}
    (choice,) = tool_calls.in_reply(whole, {"f"})["choices"]
    pieces = [({"content": written[i : i + size]}, None) for i in range(0, len(written), size)]
    chunks = ({"choices": [{"delta": d, "finish_reason": r}]} for d, r in [*pieces, ({}, "stop")])
    streamed = [chunk["choices"][0] for chunk in tool_calls.in_stream(chunks, {"f"})]
    assert "".join(each["delta"].get("content", "") for each in streamed) == content
    assert (choice["message"]["content"] or "") == content
    for reason, message in (
        (choice["finish_reason"], choice["message"]),
        (streamed[-1]["finish_reason"], streamed[-1]["delta"]),
    ):
        calls = [json.loads(c["function"]["arguments"]) for c in message.get("tool_calls", ())]
        assert (calls, reason) == ([{"a": "<b>"}] * count, "tool_calls" if count else "stop")
