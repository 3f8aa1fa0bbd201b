"""Training from a cache. Nothing here loads a specialist."""
