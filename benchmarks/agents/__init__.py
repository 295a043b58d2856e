"""Real coding agents against the server on its defaults. scripts/agents runs this."""
