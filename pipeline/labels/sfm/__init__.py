"""Depth labels from the motion of one camera, by structure from motion (SfM)."""
