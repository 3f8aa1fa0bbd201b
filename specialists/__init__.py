"""Image to cue: the specialists by kind, their registry, and the runner that calls them."""
