"""Readers of datasets in their published layouts."""
