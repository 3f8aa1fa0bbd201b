"""What every package builds on: the specialist protocol, cues, geometry, weights, errors and files."""
