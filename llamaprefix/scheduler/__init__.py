"""Requests, the scheduler that batches them, and the loop that runs it."""
