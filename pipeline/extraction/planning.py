"""The plan of an extraction: the frames that each layer of a cache is missing."""

from dataclasses import dataclass, field

from ..cache.cache import Cache
from ..cache.frame_table import FrameRecord
from ..cache.shards import LayerStorage


@dataclass
class ExtractionPlan:
    """The pending work of an extraction.

    Attributes:
        cache: The uncommitted state to write into.
        fingerprints: The cue versions to complete.
        pending_rows: The rows to write, in slot order, for each incomplete layer.
        truncated_rows: The pending rows that a marker lists although their shard is missing or truncated.
    """

    cache: Cache
    fingerprints: list[str]
    pending_rows: dict[LayerStorage, list[FrameRecord]] = field(default_factory=dict)
    truncated_rows: dict[LayerStorage, list[FrameRecord]] = field(default_factory=dict)

    @property
    def frame_count(self) -> int:
        """The number of frames that are pending in at least one layer."""
        return len({row.slot for rows in self.pending_rows.values() for row in rows})


def build_plan(cache: Cache, fingerprints: list[str]) -> ExtractionPlan:
    """Return the plan that completes the source layers of `cache` and the cues `fingerprints`. Nothing is written."""
    rows, plan = cache.list_frames(), ExtractionPlan(cache, fingerprints)
    for storage in [*cache.source_layers, *(cache.versions[fingerprint] for fingerprint in fingerprints)]:
        missing_rows = storage.find_missing_frames(rows)
        if truncated_rows := storage.find_truncated_frames(rows):
            plan.truncated_rows[storage] = truncated_rows
        if missing_rows or truncated_rows:
            plan.pending_rows[storage] = sorted(missing_rows + truncated_rows)
    return plan
