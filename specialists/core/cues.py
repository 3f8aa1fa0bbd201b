"""Cue declarations. The cache, the loader and the model read these, and hard-code no cue."""

import math
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ...common.strict_model import StrictModel

LOG_VARIANCE_RANGE = (-12.0, 4.0)  # natural logarithm; values outside it are clamped when stored
FLOAT16_MAX = 65504.0
# Keys of batches and of the cache's xarray view, which cues share.
_RESERVED_NAMES = frozenset({
    "box", "calibrated", "classes", "contested", "depth", "frame", "id", "image", "index", "intrinsics", "metric",
    "position", "right", "sequence", "sky", "slot", "source_size", "split", "status", "truth", "truth_size", "valid",
})  # fmt: skip


class Cue(StrictModel):
    """The declaration of a specialist's output map.

    Attributes:
        name: The cue's key in batches and in the cache.
        channels: The number of channels.
        low: The minimum of every channel. With `low` and `high` the cue is stored in 8 bits, otherwise as float16.
        high: The maximum of every channel.
        stride: Image pixels per cell of the map.
        mirror_negates: The channels that change sign under a horizontal flip.
        mirror_view: True if flipping the map does not give the map of the flipped image, so a cache may store both.
        description: The meaning of the channels.
        prior: For another model's depth: "metres", or "inverse" for inverse depth up to scale and shift.
    """

    name: str = Field(pattern=r"^[a-z][a-z0-9_]*$")
    channels: PositiveInt
    low: float = -FLOAT16_MAX
    high: float = FLOAT16_MAX
    stride: PositiveInt = 1
    mirror_negates: tuple[int, ...] = ()
    mirror_view: bool = False
    description: str = ""
    # Excluded when None, so that it is not part of other cues' fingerprints.
    prior: Literal["metres", "inverse"] | None = Field(default=None, exclude_if=lambda kind: kind is None)

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low must be below high, got low={self.low:g} and high={self.high:g}")
        if not all(0 <= channel < self.channels for channel in self.mirror_negates):
            raise ValueError(f"mirror_negates={self.mirror_negates} is out of range for channels={self.channels}")
        if self.name in _RESERVED_NAMES or self.name.endswith("_log_variance"):
            raise ValueError(f"the name {self.name!r} is reserved by the cache")
        if self.prior and (self.name, self.channels, self.stride, self.is_bounded) != ("prior", 1, 1, False):
            raise ValueError("a prior must have name='prior', channels=1, stride=1, and no low or high")
        return self

    @property
    def is_bounded(self) -> bool:
        """Whether the cue declares `low` and `high`."""
        return (self.low, self.high) != (-FLOAT16_MAX, FLOAT16_MAX)

    def has_same_shape(self, other: Cue) -> bool:
        """Return whether `other` has the same channels, stride and kind of prior, so that the same weights fit both."""
        return (self.channels, self.stride, self.prior) == (other.channels, other.stride, other.prior)

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """Return the map's rows and columns for an image of `height` by `width`. The grid spans the whole image."""
        return math.ceil(height / self.stride), math.ceil(width / self.stride)


EDGES = Cue(name="edges", channels=1, low=0, high=1, description="probability of an occlusion boundary")
NORMALS = Cue(
    name="normals",
    channels=3,
    low=-1,
    high=1,
    stride=4,
    mirror_negates=(0,),
    description="unit vectors; x right, y down, z forward; pointing at the camera",
)
LAYOUT = Cue(
    name="layout",
    channels=3,
    low=-math.pi / 2,
    high=math.pi / 2,
    stride=4,
    description="ground probability; ceiling or sky probability; angle above the horizon in radians",
)
METRIC_PRIOR = Cue(name="prior", channels=1, prior="metres", description="metres; 0 is unknown, and 10,000 the sky")
INVERSE_PRIOR = Cue(name="prior", channels=1, prior="inverse", description="inverse depth up to scale and shift")
PRIOR_SKY_DEPTH = 10_000.0  # metres; the value that METRIC_PRIOR holds for the sky


def get_variance_key(cue: str) -> str:
    """Return the batch key of the log-variance of `cue`."""
    return f"{cue}_log_variance"
