"""The specialist interface, a frozen function from images to a cue and its log-variance, and its output checks."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common.errors import PluginError
from .cues import Cue
from .weights import compute_sha256


@dataclass
class Images:
    """A batch of images on the specialist's device.

    Attributes:
        rgb: (B, 3, H, W) float32 in [0, 1].
        intrinsics: (B, 4): fx, fy, cx, cy in pixels of `rgb`.
        right: The right camera's images, like `rgb`, if the specialist sets `stereo`.
    """

    rgb: Tensor
    intrinsics: Tensor
    _shared_results: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    right: Tensor | None = None

    @property
    def size(self) -> tuple[int, int]:
        """(H, W)."""
        return self.rgb.shape[2], self.rgb.shape[3]

    def shared(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, memoized under `key` for this batch, so that specialists can share a backbone pass."""
        if key not in self._shared_results:
            self._shared_results[key] = compute()
        return self._shared_results[key]


class CueMap(NamedTuple):
    """A specialist's output, on the grid that its cue declares.

    Attributes:
        value: (B, C, h, w).
        log_variance: (B, 1, h, w): the natural logarithm of the expected squared error per channel.
    """

    value: Tensor
    log_variance: Tensor


class Specialist:
    """Base class of specialists. A subclass sets `cue` and implements `__call__`.

    Planning constructs every specialist, so construction must be cheap: build networks in `load`.

    Args:
        weights: The path given as `--weights CUE=PATH`, if any.

    Attributes:
        cue: The declaration of the output.
        revision: Increment it whenever the same image and weights would give a different output.
        variance: How the log-variance is estimated. It is recorded in the cache.
        stereo: Whether `__call__` reads `images.right`.
        parameters: The parameter count, for `thirdeye specialists list`.
        licence: The licence of the weights.
        source: The origin of the weights.
    """

    cue: Cue
    revision = "1"
    variance = "given by the specialist"
    stereo = False
    parameters = 0
    licence = "not stated"
    source = "not stated"

    def __init__(self, weights: Path | None = None) -> None:
        self.weights = weights

    def identity(self) -> dict[str, str]:
        """Return everything but the name and `revision` that determines the output, for the cache's fingerprint."""
        return {"weights": compute_sha256(self.weights)} if self.weights else {}

    def fitted_on(self) -> list[str]:
        """Return a description of each dataset that ThirdEye fitted this specialist's heads on."""
        return []

    def load(self, device: torch.device) -> None:
        """Load the networks onto `device`. Called once per worker, before the first batch."""

    def __call__(self, images: Images) -> CueMap | Tensor:
        """Compute the cue of `images`, with gradients disabled. A single tensor gets a log-variance of 0."""
        raise NotImplementedError


def add_default_variance(output: Any) -> Any:
    """Pair `output` with a log-variance of 0 if it is a single tensor. Return anything else unchanged."""
    if isinstance(output, Tensor):
        return CueMap(output, output.new_zeros((*output.shape[:1], 1, *output.shape[2:]), dtype=torch.float32))
    return output


def validate_output(name: str, cue: Cue, images: Images, output: object) -> CueMap:
    """Check a specialist's output against its declaration.

    Args:
        name: The specialist's name, for error messages.
        cue: The declaration.
        images: The input batch.
        output: What the specialist returned.

    Returns:
        The output in float32, on the device of `images`.

    Raises:
        PluginError: The output has the wrong type or shape, is not finite, or is out of range.
    """
    cue_map = validate_output_shapes(name, cue, images, output)
    validate_extrema(name, cue, compute_extrema(cue_map).tolist())
    return cue_map


def validate_output_shapes(name: str, cue: Cue, images: Images, output: object) -> CueMap:
    """Run the type and shape checks of `validate_output` for `name`, `cue`, `images` and `output`, without a sync."""
    output = add_default_variance(output)
    if not (isinstance(output, tuple) and len(output) == 2 and all(isinstance(item, Tensor) for item in output)):
        problem = f"a {type(output).__name__}, expected one tensor or two tensors (value and log-variance)"
        raise _make_output_error(name, cue, problem)
    for label, tensor, channels in ("value", output[0], cue.channels), ("log-variance", output[1], 1):
        expected_shape = (len(images.rgb), channels, *cue.grid(*images.size))
        if tensor.shape != expected_shape:
            raise _make_output_error(name, cue, f"a {label} of shape {tuple(tensor.shape)}, expected {expected_shape}")
    return CueMap(*(tensor.to(images.rgb.device, torch.float32) for tensor in output))


def compute_extrema(output: CueMap) -> Tensor:
    """Return (4,): the minimum and maximum of the value of `output`, then of its log-variance. NaN propagates."""
    return torch.stack([extremum for tensor in output for extremum in (tensor.amin(), tensor.amax())])


def validate_extrema(name: str, cue: Cue, extrema: Sequence[float]) -> None:
    """Run the value checks of `validate_output` for `name` and `cue`, on the `extrema` from `compute_extrema`."""
    for label, bounds in ("value", extrema[:2]), ("log-variance", extrema[2:]):
        if not all(map(math.isfinite, bounds)):
            raise _make_output_error(name, cue, f"NaN or infinity in its {label}")
    minimum, maximum = extrema[:2]
    tolerance = 1e-3 * (cue.high - cue.low)  # allows for rounding, and is less than one quantization step
    if minimum < cue.low - tolerance or maximum > cue.high + tolerance:
        problem = (
            f"values from {minimum:.4g} to {maximum:.4g}, outside its cue's range of {cue.low:.4g} to {cue.high:.4g}"
        )
        raise _make_output_error(name, cue, problem)


def _make_output_error(name: str, cue: Cue, problem: str) -> PluginError:
    return PluginError(f"The specialist {cue.name}={name} returned {problem}. Correct it, or select another.")
