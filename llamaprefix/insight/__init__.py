"""What a person is shown: why a request missed, and what the cache holds."""
