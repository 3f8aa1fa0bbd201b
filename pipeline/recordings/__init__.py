"""Recordings of a user's own camera, as their tools write them. `datasets/recording.py` makes a dataset of one."""
