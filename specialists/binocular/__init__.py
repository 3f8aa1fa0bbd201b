"""The binocular network, and its specialist for the `segments` cue."""
