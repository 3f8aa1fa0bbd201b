"""The grid of a sweep: every combination of the values of some recipe settings."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ...common.errors import ConfigurationError
from ...common.plugins import get_code_name

MAX_SWEEP_POINTS = 1000


class SweepPoint(NamedTuple):
    """One combination of a sweep, whose `settings` are values by dotted key. Without a sweep, they are empty."""

    settings: dict[str, Any]

    @property
    def labels(self) -> list[str]:
        """Each setting as KEY=VALUE."""
        return [f"{key}={_format_value(value)}" for key, value in self.settings.items()]

    @property
    def relative_path(self) -> Path:
        """One directory level per setting, independent of their order."""
        return Path(*(quote(label, safe="=,+[]") for label in sorted(self.labels)))


def _format_value(value: Any) -> str:
    if callable(value):
        return get_code_name(value)
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def build_sweep_points(sweep: Mapping[str, Iterable[Any]], settings: Mapping[str, Any]) -> list[SweepPoint]:
    """Return every combination of the values in `sweep`, starting with that of the first values.

    Args:
        sweep: The values of each swept setting, by dotted key.
        settings: The fixed settings, by dotted key.

    Raises:
        ConfigurationError: If a key is "seed" or is also in `settings`, its values are not a list, or there are more
            than MAX_SWEEP_POINTS combinations.
    """
    values_by_key = {}
    for key, values in sweep.items():
        if key == "seed":
            raise ConfigurationError("The setting 'seed' cannot be swept. Use `seeds` to train with several.")
        if key in settings:
            raise ConfigurationError(f"{key!r} is in both `sweep` and `settings`. Remove one of the two.")
        values_by_key[key] = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
        if not values_by_key[key]:
            raise ConfigurationError(f"`sweep` must give a non-empty list of values for {key!r}, got {values!r}.")
    if (point_count := math.prod(map(len, values_by_key.values()))) > MAX_SWEEP_POINTS:
        raise ConfigurationError(
            f"The sweep has {point_count:,} combinations, and the limit is {MAX_SWEEP_POINTS:,}. Give fewer values."
        )
    return [SweepPoint(dict(zip(sweep, values, strict=True))) for values in itertools.product(*values_by_key.values())]
