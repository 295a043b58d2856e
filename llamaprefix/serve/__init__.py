"""The server for OpenAI's and Anthropic's clients."""
