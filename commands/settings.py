"""The `--set KEY=VALUE` option, which overrides a recipe's settings."""

from collections.abc import Sequence
from typing import Any

import click


def parse_setting_lists(
    context: click.Context, parameter: click.Parameter, assignments: Sequence[str]
) -> dict[str, list[Any]]:
    """Parse each of `assignments`, KEY=VALUE[,VALUE...] with values in YAML's flow syntax.

    `context` and `parameter` are the arguments of a click callback.
    """
    values_by_key: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, _, text = (token.strip() for token in assignment.partition("="))
        if not key or not (values := _parse_values(text)):
            raise click.BadParameter(f"Expected KEY=VALUE, such as 'augment.crop=[96,128]', got {assignment!r}.")
        if key in values_by_key:
            raise click.BadParameter(f"{key} is set more than once. Set it only once.")
        values_by_key[key] = values
    return values_by_key


def _parse_values(text: str) -> list[Any]:
    """Return the comma-separated values in `text`, or an empty list if it is malformed."""
    import yaml  # imported lazily: --help imports this module

    try:
        values = yaml.safe_load(f"[{text}]")
    except yaml.YAMLError, ValueError:
        return []
    return values if isinstance(values, list) else []


def parse_settings(context: click.Context, parameter: click.Parameter, assignments: Sequence[str]) -> dict[str, Any]:
    """Like `parse_setting_lists` with `context` and `parameter`, for `assignments` of one value each."""
    values_by_key = parse_setting_lists(context, parameter, assignments)
    for key, values in values_by_key.items():
        if len(values) > 1:
            raise click.BadParameter(
                f"{key} has {len(values)} values. Write a list in brackets, as in 'augment.crop=[96,128]', or sweep "
                "the values with `thirdeye ablate`."
            )
    return {key: value for key, (value,) in values_by_key.items()}


settings_option = click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    callback=parse_settings,
    help="Override a recipe setting, such as model.bins=32. Repeatable.",
)
