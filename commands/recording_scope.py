"""Options of `finetune` that apply to all recordings, or as RECORDING=VALUE to one of them."""

import copy
import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import click

RECORDINGS_ARGUMENT = "recording"
SCOPED_VALUES_KEY = "thirdeye.recording_options"  # in the context's `meta`: the options of each recording


def allow_recording_scope(names: Collection[str]) -> Callable[[click.Command], click.Command]:
    """Return a decorator that lets a command's options `names` be repeated as RECORDING=VALUE.

    The command's argument RECORDINGS_ARGUMENT must be eager. A value without a recording is passed as usual.
    """

    def decorate(command: click.Command) -> click.Command:
        for option in command.params:
            if isinstance(option, click.Option) and option.name in names:
                original = copy.copy(option)
                option.metavar = original.make_metavar(click.Context(command))
                option.type, option.multiple, option.callback = click.STRING, True, partial(_parse_values, original)
        return command

    return decorate


def _split_scope(text: str, recordings: Sequence[os.PathLike[str]]) -> tuple[str | None, str]:
    """Return the one of `recordings` that precedes an equals sign in `text`, or None, and the remaining text."""
    paths = {os.path.abspath(recording): os.fspath(recording) for recording in recordings}
    for index in (index for index, character in enumerate(text) if character == "=" and index):
        if recording := paths.get(os.path.abspath(text[:index])):
            return recording, text[index + 1 :]
    return None, text


def _parse_values(option: click.Option, context: click.Context, _: click.Parameter, texts: Sequence[str]) -> Any:
    """Convert `texts` as the unmodified `option` would. Store the scoped values in `context`, and return the other."""
    texts_by_recording: dict[str | None, list[str]] = {}
    for text in texts:
        recording, value_text = _split_scope(text, context.params.get(RECORDINGS_ARGUMENT) or ())
        texts_by_recording.setdefault(recording, []).append(value_text)
    values = {}
    for recording, value_texts in texts_by_recording.items():
        if len(value_texts) > 1 and not option.multiple:
            raise click.UsageError(
                f"{option.opts[0]} is passed more than once. Pass it once, or once per recording as RECORDING=VALUE."
            )
        value = option.type_cast_value(context, value_texts if option.multiple else value_texts[0])
        values[recording] = option.callback(context, option, value) if option.callback else value
    for recording in values.keys() - {None}:
        context.meta.setdefault(SCOPED_VALUES_KEY, {}).setdefault(recording, {})[option.name] = values[recording]
    return values.get(None)
