"""Keeps frames in device memory after their first read, so that later epochs need no host I/O."""

from collections.abc import Sequence

from torch import Tensor

from ...pipeline.cache import Batch, FrameRecord, Reader
from .augment import SampleSpec

type _EntryKey = tuple[Reader, int, str, bool]  # the reader, slot, field key, and whether it is the mirrored view


def count_stored_bytes(reader: Reader, rows: Sequence[FrameRecord]) -> int:
    """Return the bytes that `rows` of `reader` occupy in a DeviceFrameCache, including their mirrored views."""
    return len(rows) * sum(field.byte_count * (2 if field.mirrored_storage else 1) for field in reader.fields.values())


def _make_entry_key(spec: SampleSpec, field_key: str) -> _EntryKey:
    return spec.reader, spec.row.slot, field_key, spec.reader.fields[field_key].uses_mirrored_view(spec.mirror)


class DeviceFrameCache:
    """Uncropped, undecoded frames on a device.

    Attributes:
        enabled: Whether `add_frames` stores anything. False initially.
        entries: The tensor, (C, h, w), of each field of each stored frame.
    """

    def __init__(self) -> None:
        self.enabled = False
        self.entries: dict[_EntryKey, Tensor] = {}

    def has_frames(self, specs: Sequence[SampleSpec]) -> bool:
        """Return whether every field of all `specs` is stored."""
        return all(_make_entry_key(spec, key) in self.entries for key in specs[0].reader.fields for spec in specs)

    def add_frames(self, specs: Sequence[SampleSpec], quantized: Batch) -> None:
        """Store the frames of `specs` from their uncropped batch `quantized`, if the cache is enabled."""
        if not self.enabled:
            return
        for key, frames in quantized.items():
            for spec, frame in zip(specs, frames, strict=True):
                if (entry_key := _make_entry_key(spec, key)) not in self.entries:
                    self.entries[entry_key] = frame.clone()  # a view would retain the whole batch

    def get_frames(self, specs: Sequence[SampleSpec]) -> dict[str, list[Tensor]]:
        """Return the stored frame of each of `specs`, by field key."""
        return {key: [self.entries[_make_entry_key(spec, key)] for spec in specs] for key in specs[0].reader.fields}
