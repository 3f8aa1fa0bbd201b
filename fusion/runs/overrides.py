"""Merges overrides, given by dotted key or as nested tables, into the values of a recipe."""

from collections.abc import Mapping
from typing import Any

MAX_KEY_DEPTH = 3  # in `loss.own.package.module:function`, the remaining dots belong to the function's name


def expand_dotted_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` as nested dicts, so that {"model.bins": 32} becomes {"model": {"bins": 32}}."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        name, *subkeys = str(key).split(".", MAX_KEY_DEPTH - 1)
        for subkey in reversed(subkeys):
            value = {subkey: value}
        nested = merge_tables(nested, {name: value})
    return nested


def flatten_tables(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested `values` by dotted key, each preceded by `prefix`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten_tables(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def merge_tables(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` updated with `changes`. Nested tables are merged key by key, and neither input is modified."""
    merged = dict(values)
    for key, value in changes.items():
        is_table = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge_tables(merged[key], value) if is_table else value
    return merged
