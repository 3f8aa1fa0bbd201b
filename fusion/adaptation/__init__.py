"""Adapts the backbone of a run to a camera with low-rank adapters. The result is frozen and cached like any cue."""
