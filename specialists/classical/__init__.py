"""Weightless specialists based on image filters."""
