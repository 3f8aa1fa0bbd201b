"""Fusion of range measurements with the network's depth at run time."""
