"""Runs the stages of `finetune`, and logs the equivalent command of each."""

import json
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from ...common.progress import log
from ...pipeline.extraction.config import ExtractionConfig
from ...pipeline.extraction.extract import run_extraction
from ...pipeline.extraction.summary import Extracted
from ..reports import text

# The keywords whose command-line option is repeated for each item.
_REPEATED_FLAGS = {
    "split_files": "--split-file",
    "specialists": "--specialist",
    "weights": "--weights",
    "cache": "--cache",
    "settings": "--set",
}


def format_command(name: str, keywords: Mapping[str, Any]) -> str:
    """Return the shell command that runs the subcommand `name` with `keywords`."""
    tokens = ["thirdeye", *name.split()]
    for keyword, value in keywords.items():
        flag = f"--{keyword.replace('_', '-')}"
        if keyword in _REPEATED_FLAGS and isinstance(value, Mapping):
            format_item = _format_setting if keyword == "settings" else str
            for key, item in value.items():
                tokens += [_REPEATED_FLAGS[keyword], f"{key}={format_item(item)}"]
        elif keyword in _REPEATED_FLAGS and isinstance(value, tuple | list):
            for item in value:
                tokens += [_REPEATED_FLAGS[keyword], str(item)]
        elif isinstance(value, tuple | list):
            tokens += [flag, ("x" if keyword.endswith("size") else ",").join(map(str, value))]
        elif value is True:
            tokens.append(flag)
        elif value is False and keyword == "hold_out":
            tokens.append("--no-hold-out")
        elif value is not None and value is not False:
            tokens += [flag, str(value)]
    return shlex.join(tokens)


def _format_setting(value: object) -> str:
    return json.dumps(value, default=str)  # JSON is a subset of the YAML that --set parses


class StageRunner:
    """Runs stages on `device`, or on the default device if it is None.

    Attributes:
        commands: The equivalent command of each stage so far.
    """

    def __init__(self, device: str | None) -> None:
        self.device = device
        self.commands: list[str] = []

    def run[T](self, name: str, function: Callable[..., T], **keywords: Any) -> T:
        """Return `function(**keywords)`, which the subcommand `name` calls."""
        keywords |= {"device": self.device} if self.device else {}
        self._log_command(name, keywords)
        return function(**keywords)

    def extract(self, config: ExtractionConfig) -> Extracted:
        """Run the extraction that `config` describes, and log its summary."""
        self._log_command("extract", config.to_keywords())
        extracted = run_extraction(config)
        log.info("\n".join(text.format_extraction_result(extracted)))
        return extracted

    def _log_command(self, name: str, keywords: Mapping[str, Any]) -> None:
        self.commands.append(format_command(name, keywords))
        log.info(f"\n$ {self.commands[-1]}")
