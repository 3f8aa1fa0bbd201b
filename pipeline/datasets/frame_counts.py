"""Accounting of the frames that a dataset lists, so that none is dropped without being counted."""

from dataclasses import dataclass, field


@dataclass
class FrameCounts:
    """The number of frames at each stage of reading a dataset.

    The reader yields `listed - subsampled - sum(excluded.values())` frames.

    Attributes:
        listed: Images in the source.
        paired: Listed images that have depth.
        subsampled: Frames removed by `max_frames` or `limit`.
        excluded: Frames removed for any other reason, including failed pairing, by reason.
    """

    listed: int = 0
    paired: int = 0
    subsampled: int = 0
    excluded: dict[str, int] = field(default_factory=dict)

    @property
    def selected(self) -> int:
        """The number of frames that the reader yields."""
        return self.listed - self.subsampled - sum(self.excluded.values())

    def exclude(self, reason: str, frame_count: int = 1) -> None:
        """Record that `frame_count` frames were excluded for `reason`, a short lower-case phrase."""
        if frame_count:
            self.excluded[reason] = self.excluded.get(reason, 0) + frame_count
