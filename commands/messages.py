"""Rewrite the Python keywords in the library's messages as command-line options.

The library writes a parameter in backticks, as `max_frames` or `max_frames=200`.
"""

import ast
import logging
import re
import shlex
from contextlib import suppress

import click

_PARAMETER_PATTERN = re.compile(r"`(?P<name>[a-z_]+)(?:=(?P<value>[^`]+))?`")


def format_keywords_as_options(message: str, command: click.Command) -> str:
    """Return `message` with each backticked parameter that is an option of `command` in command-line syntax."""
    options = {option.name: option for option in command.params if isinstance(option, click.Option)}

    def replace_match(match: re.Match[str]) -> str:
        option = options.get(match["name"])
        return _format_option(option, match["value"]) if option else match[0]

    return _PARAMETER_PATTERN.sub(replace_match, message)


def _format_option(option: click.Option, literal: str | None) -> str:
    flag = option.opts[0]
    if literal is None:
        return flag
    value: object = literal
    with suppress(ValueError, SyntaxError):  # a placeholder such as PATH is printed unchanged
        value = ast.literal_eval(literal)
    if isinstance(value, bool):
        return flag if value or not option.secondary_opts else option.secondary_opts[0]
    if isinstance(value, dict):
        return " ".join(f"{flag} {shlex.quote(f'{key}={item}')}" for key, item in value.items())
    if isinstance(value, tuple | list):
        separator = "x" if flag.endswith("size") else ","
        value = separator.join(map(str, value))
    return f"{flag} {shlex.quote(str(value))}"


class OptionFormatter(logging.Formatter):
    """Applies `format_keywords_as_options` for `command` to each log record."""

    def __init__(self, command: click.Command) -> None:
        super().__init__()
        self.command = command

    def format(self, record: logging.LogRecord) -> str:
        return format_keywords_as_options(super().format(record), self.command)
