"""The names that the `only` parameter of `probe` accepts. `--help` reads them without importing torch."""

PROBE_GROUPS = ("memory", "edges", "image", "wrong-cues", "cue-noise", "video")
