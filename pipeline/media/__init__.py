"""Listing and decoding images, depth maps and videos, for datasets and prediction alike."""
