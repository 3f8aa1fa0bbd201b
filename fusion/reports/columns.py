"""Aligned plain-text tables for a terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def format_columns(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return `header` and `rows` as left-aligned columns."""
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def format_records(title: str, records: Mapping[Any, Mapping[str, Any]], columns: Mapping[str, tuple[str, str]]) -> str:
    """Return a table with one row per record.

    Args:
        title: The header of the first column, which holds the keys of `records`.
        records: Each row's values, by column key.
        columns: Each column key's header and format specification. A column without any value is omitted.
    """
    visible_keys = [key for key in columns if any(record.get(key) is not None for record in records.values())]
    rows = (
        [name, *("" if record.get(key) is None else format(record[key], columns[key][1]) for key in visible_keys)]
        for name, record in records.items()
    )
    return format_columns([title, *(columns[key][0] for key in visible_keys)], rows)
