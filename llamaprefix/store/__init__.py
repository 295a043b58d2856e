"""The tiers outside the engine."""
