"""The OpenAI-compatible server. It needs the extra `server`."""
