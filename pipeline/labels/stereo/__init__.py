"""Depth labels from stereo pairs."""
