"""Chats as text: rendering, trimming and OpenAI's messages. It needs no weights."""
