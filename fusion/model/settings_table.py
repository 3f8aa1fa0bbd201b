"""The base class of a recipe and its tables, whose validation errors suggest the nearest key."""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from ...common.errors import ConfigurationError
from ...common.strict_model import StrictModel


class SettingsTable(StrictModel):
    """A table of settings whose constructor raises ConfigurationError for an unknown key or an invalid value."""

    def __init__(self, /, **values: Any) -> None:
        with translate_settings_errors(type(self), type(self).__name__):
            super().__init__(**values)

    # Otherwise pydantic also calls `__init__` for nested tables and stored records, whose readers raise other errors.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]


def _list_keys(table: type[SettingsTable]) -> Iterator[str]:
    """Yield the dotted key of each setting and each nested table of `table`."""
    for name, field in table.model_fields.items():
        yield name
        if isinstance(field.default, SettingsTable):
            yield from (f"{name}.{key}" for key in _list_keys(type(field.default)))


def _find_nearest_keys(table: type[SettingsTable], unknown_key: str) -> list[str]:
    """Return the keys of `table` whose last component is nearest to that of `unknown_key`, preferring its own table."""
    prefix, _, name = unknown_key.lower().rpartition(".")
    keys = list(_list_keys(table))
    nearest_names = difflib.get_close_matches(name, [key.rpartition(".")[2] for key in keys], 1)
    matches = [key for key in keys if key.rpartition(".")[2] in nearest_names]
    return [key for key in matches if key.rpartition(".")[0] == prefix] or matches


def _describe_error(table: type[SettingsTable], error: Mapping[str, Any]) -> str:
    key, value = ".".join(map(str, error["loc"])), error["input"]
    if error["type"] == "missing":
        return f"{key} is missing"
    if error["type"] != "extra_forbidden":
        reason = error["msg"].removeprefix("Value error, ")
        return f"{key}={value!r}: {reason[0].lower()}{reason[1:]}"
    while isinstance(value, dict) and value:  # a misspelled table: the key of its first setting finds the right one
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    nearest_keys = " or ".join(map(repr, _find_nearest_keys(table, key)))
    return f"there is no setting {key!r}" + (f" (did you mean {nearest_keys}?)" if nearest_keys else "")


@contextmanager
def translate_settings_errors(table: type[SettingsTable], subject: str) -> Iterator[None]:
    """Re-raise a failed validation of `table` as a ConfigurationError that names `subject`, each key and its value."""
    try:
        yield
    except ValidationError as error:
        causes = "; ".join(_describe_error(table, item) for item in error.errors())
        raise ConfigurationError(f"{subject} is not valid: {causes}. docs/training.md lists the settings.") from None
