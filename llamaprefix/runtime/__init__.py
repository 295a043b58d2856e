"""The cache at work: it plans, applies the plan to the engine, and decodes."""
