"""Depth metrics, evaluation protocols and scoring. No module in this package writes files."""
