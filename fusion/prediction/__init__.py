"""Inference on photos and videos, with the specialists run on each input instead of read from a cache."""
