"""Real clients on their defaults: a streamed two-step tool loop, whose second step hits."""

import re
import subprocess
import sys

import pytest

from llamaprefix.testing import scripted_model
from tests.serve.process import serving
from tests.serve.scripted import ANSWER, CALL, RESULT
from tests.support import WAIT, optional, until

_BY_HAND = """
for step in range(2):
    message = ask()
    chat.append(message)
    for call in message.tool_calls or ():
        result = weather(**json.loads(call.function.arguments))
        chat.append(dict(role="tool", tool_call_id=call.id, content=result))
print(message.content)
"""
PROGRAMS = {
    "openai": """
import openai
def ask():
    with openai.OpenAI().chat.completions.stream(model="any", messages=chat, tools=TOOLS) as stream:
        kinds = [event.type for event in stream]
        message = stream.get_final_completion().choices[0].message
    assert not message.tool_calls or "tool_calls.function.arguments.done" in kinds
    return message
"""
    + _BY_HAND,
    "anthropic": """
import anthropic
runner = anthropic.Anthropic().beta.messages.tool_runner(
    model="any", max_tokens=999, messages=chat, tools=[anthropic.beta_tool(weather)], stream=True
)
print(runner.until_done().content[-1].text)
""",
    "agents": """
import agents
agents.set_tracing_disabled(True)  # it would upload them
async def main():
    agent = agents.Agent(name="Guide", tools=[agents.function_tool(weather)])
    run = agents.Runner.run_streamed(agent, QUESTION)
    async for event in run.stream_events():
        pass
    print(run.final_output)
asyncio.run(main())
""",
    "pydantic_ai": """
import pydantic_ai
async def main():
    async with pydantic_ai.Agent("openai:any", tools=[weather]).run_stream(QUESTION) as run:
        print(await run.get_output())
asyncio.run(main())
""",
    "langchain_openai": """
import functools, operator
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
model = ChatOpenAI(model="any").bind_tools([weather])
for step in range(2):
    message = functools.reduce(operator.add, model.stream(chat))
    chat += [message, *map(tool(weather).invoke, message.tool_calls)]
print(message.content)
""",
    "litellm": """
import litellm
def ask():
    chunks = list(litellm.completion("openai/any", chat, tools=TOOLS, stream=True))
    return litellm.stream_chunk_builder(chunks).choices[0].message
"""
    + _BY_HAND,
}
HARNESS = f"""
import asyncio, json
QUESTION = "How is the capital?"
chat = [dict(role="user", content=QUESTION)]
def weather(city: str) -> str:
    '''Tells the weather.'''
    print("Asked for", city)
    return {RESULT!r}
CITY = dict(type="object", properties=dict(city=dict(type="string")), required=["city"])
TOOLS = [dict(type="function", function=dict(name="weather", parameters=CITY))]
"""


@pytest.mark.parametrize("module", PROGRAMS)
@pytest.mark.sweep
def test_a_tool_loop_finishes_and_its_second_step_hits(module):
    optional(module, load=False)
    with serving("--no-lookahead", model=scripted_model({"": CALL, RESULT: ANSWER})) as server:
        environment = {
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "ANTHROPIC_BASE_URL": server.url,
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "none"),
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # it would download one
        }
        command = [sys.executable, "-c", HARNESS + PROGRAMS[module]]
        result = subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=2 * WAIT
        )
        assert "Asked for Oslo" in result.stdout and ANSWER in result.stdout, result.stderr
        until(lambda: server.log.count("prompt=") == 2)
        counts = re.findall(r"prompt=(\d+) cached=(\d+) reply=(\d+)", server.log)
        (prompt, _, reply), (_, cached, _) = ([*map(int, each)] for each in counts)
        assert cached >= prompt + reply - 1
