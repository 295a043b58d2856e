"""From schemas and tools to a grammar that holds a reply to them."""
