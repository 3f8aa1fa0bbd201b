"""The default specialists: one frozen DINOv2, small heads, and their weights."""
