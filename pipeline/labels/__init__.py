"""Depth labels that are computed from images: from stereo pairs, or by structure from motion."""
