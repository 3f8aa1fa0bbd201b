"""The differences between two runs' recipes, cues and training data."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..runs.run import RunRecord

MISSING_VALUE = "none"
# Recipe fields whose effect is already shown by the record's step count and cues.
REDUNDANT_FIELDS = {"epochs", "min_steps", "steps", "without"}


class _Setting(NamedTuple):
    value: str
    digest: str = ""  # distinguishes caches, specialists or weights that have the same `value`


def _flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, _Setting]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            text = MISSING_VALUE if value is None else str(value)
            yield prefix + key, _Setting(text.lower() if isinstance(value, bool) else text)


def _collect_settings(record: RunRecord) -> dict[str, _Setting]:
    caches = " + ".join(f"{source.dataset.name} {source.size[0]}x{source.size[1]}" for source in record.sources)
    settings = {"data": _Setting(caches, "+".join(source.content[:6] for source in record.sources))}
    for cue, version in record.cues.items():
        # A fixed size makes the fingerprint independent of the cache's image size.
        settings[f"cue {cue}"] = _Setting(version.specialist, version.compute_fingerprint((1, 1))[:6])
    for name, source_hash in record.code.items():
        settings[f"code {name}"] = _Setting("source", source_hash[:6])
    settings["init"] = _Setting(record.init or MISSING_VALUE, record.init_hash[:6])
    settings["steps"] = _Setting(f"{record.steps}{'' if record.finished else ' (unfinished)'}")
    return settings | dict(_flatten_settings(record.recipe.model_dump(mode="json", exclude=REDUNDANT_FIELDS)))


def describe_run_differences(reference: RunRecord, record: RunRecord) -> list[str]:
    """Return one line for each change from `reference` to `record`, such as "model.gating: true → false"."""
    old_settings, new_settings = _collect_settings(reference), _collect_settings(record)
    missing, differences = _Setting(MISSING_VALUE), []
    for key in old_settings | new_settings:
        old, new = old_settings.get(key, missing), new_settings.get(key, missing)
        if old.value != new.value:
            differences.append(f"{key}: {old.value} → {new.value}")
        elif old.digest != new.digest:
            differences.append(f"{key}: {old.value} ({old.digest}) → {new.value} ({new.digest})")
    return differences
