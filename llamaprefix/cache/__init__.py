"""The KV cache manager, and the parts that it is made of. Nothing here knows of requests."""
