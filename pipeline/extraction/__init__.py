"""Extraction: updates a cache from its dataset and specialists."""
