"""What the cache would do with recorded traffic, worked out with no model."""
