"""A regression test that fails if somebody moves the clock into the system prompt.

pytest test_prompt_is_cacheable.py
"""

from llamaprefix.testing import assert_decodes_at_most, assert_equals_cold

RULES = "You help the customers of a bicycle shop. Be brief, and never invent a price. " * 5


def build_messages(question, now):
    """In a real project, import this from the application."""
    return [
        {"role": "system", "content": RULES},
        {"role": "user", "content": f"{question} (It is {now}.)"},
    ]


def test_the_rules_are_read_once(tiny_llama):
    tiny_llama.create_chat_completion(build_messages("Are you open?", "10:41"), max_tokens=4)
    with assert_decodes_at_most(tiny_llama, 60), assert_equals_cold(tiny_llama):
        tiny_llama.create_chat_completion(
            build_messages("Do you fix tyres?", "10:52"), max_tokens=4
        )
