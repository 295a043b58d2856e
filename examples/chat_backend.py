"""A chat backend. Every user's history stays warm, with no session handling for the cache.

MODEL=model.gguf uvicorn chat_backend:app
curl localhost:8000/chat/1 --json '{"text": "Hello"}'
"""

import os
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Body, FastAPI
from fastapi.responses import StreamingResponse

from llamaprefix import AsyncLlama, Llama

RULES = {"role": "system", "content": "You answer in one short sentence."}

llm = AsyncLlama(
    Llama(os.environ["MODEL"], n_ctx=4096, prefix_cache={"overflow": "trim"}, verbose=False)
)
chats: dict[str, list[dict[str, str]]] = defaultdict(lambda: [RULES])
app = FastAPI()


@app.post("/chat/{chat_id}")
async def chat(chat_id: str, text: Annotated[str, Body(embed=True)]) -> StreamingResponse:
    messages = [*chats[chat_id], {"role": "user", "content": text}]
    stream = await llm.create_chat_completion(messages, max_tokens=64, stream=True)

    async def relay() -> AsyncIterator[str]:
        reply = ""
        async for chunk in stream:
            piece = chunk["choices"][0]["delta"].get("content", "")
            reply += piece
            yield piece
        chats[chat_id] = [*messages, {"role": "assistant", "content": reply}]

    return StreamingResponse(relay(), media_type="text/plain")
