"""Formatting of results as HTML pages, tables and terminal text."""
