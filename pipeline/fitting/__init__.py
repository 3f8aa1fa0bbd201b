"""Fitting and scoring of specialists against labels derived from ground-truth depth."""
