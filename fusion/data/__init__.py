"""Turns a cache into batches: frame selection, sampling order, loading and augmentation."""
