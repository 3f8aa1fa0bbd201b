"""A specialist with the variance head that `thirdeye specialists fit` fitted for it.

Its `weights` is a directory with the head and a copy of the base specialist's weights, so that one path names both.
"""

import json
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.atomic_io import write_atomically
from ...common.geometry.tensors import resample_maps
from ..core.base import CueMap, Images, Specialist, add_default_variance
from ..core.variance import HeadOutput, VarianceHead
from ..core.weights import compute_sha256, list_visible_files, load_state_strictly, read_checkpoint, read_metadata

HEAD_FILENAME = "thirdeye-variance.safetensors"
MAX_CUE_CHANNELS = 8  # the head reads only the first channels of a wider cue
AUXILIARY_CHANNELS = 6  # the base log-variance, the grayscale image and four contrast maps


def has_variance_head(weights: Path | None) -> bool:
    """Return whether `weights` is a directory that `save_variance_head` wrote."""
    return bool(weights and (weights / HEAD_FILENAME).is_file())


def find_base_weights(directory: Path) -> Path | None:
    """Return the base specialist's weights within the variance head's `directory`, or None if it has none."""
    name = Path(read_metadata(directory / HEAD_FILENAME).get("weights", "")).name
    return directory / "weights" / name if name else None


def _compute_log_contrast(maps: Tensor, window_size: int) -> Tensor:
    """Return (B, 1, h, w): the log mean squared deviation of `maps`, (B, C, h, w), from their local mean."""
    local_mean = F.avg_pool2d(maps, window_size, 1, window_size // 2, count_include_pad=False)
    return ((maps - local_mean).square().mean(1, keepdim=True) + 1e-6).log()


def build_variance_features(images: Images, output: CueMap) -> HeadOutput:
    """Build the input of a variance head.

    Args:
        images: The input batch.
        output: The base specialist's output for `images`.

    Returns:
        The cue's value, and features on its grid: the value, its log-variance, the grayscale image, and the local
        contrast of the value and of the image at two scales.
    """
    value, log_variance = output
    gray = resample_maps(images.rgb.mean(1, keepdim=True), value.shape[2:])
    contrasts = [_compute_log_contrast(maps, window_size) for maps in (value, gray) for window_size in (3, 9)]
    return HeadOutput(value, torch.cat([value[:, :MAX_CUE_CHANNELS], log_variance, gray, *contrasts], 1))


def save_variance_head(head: VarianceHead, fitted_on: list[str], weight_paths: list[Path], directory: Path) -> None:
    """Write a variance head, with a copy of the base specialist's weights.

    Args:
        head: The fitted head, on the CPU.
        fitted_on: A description of each dataset that it was fitted on.
        weight_paths: The base specialist's weights, followed by any files that must be in the same directory.
        directory: The output directory.
    """
    for weight_path in weight_paths:
        for path in list_visible_files(weight_path):
            write_atomically(directory / "weights" / path.relative_to(weight_path.parent), path.read_bytes())
    metadata = {"fitted_on": json.dumps(fitted_on), "weights": weight_paths[0].name if weight_paths else ""}
    write_atomically(directory / HEAD_FILENAME, safetensors.torch.save(head.state_dict(), metadata))


class FittedVarianceSpecialist(Specialist):
    """Replaces the log-variance of `base_specialist` with the output of the variance head in `directory`."""

    variance = "fitted head"

    def __init__(self, base_specialist: Specialist, directory: Path) -> None:
        super().__init__(directory)
        self.base_specialist, self.directory = base_specialist, directory
        self.cue, self.revision, self.stereo = base_specialist.cue, base_specialist.revision, base_specialist.stereo

    def identity(self) -> dict[str, str]:
        return self.base_specialist.identity() | {"weights": compute_sha256(self.directory)}

    def fitted_on(self) -> list[str]:
        return json.loads(read_metadata(self.directory / HEAD_FILENAME).get("fitted_on", "[]"))

    def load(self, device: torch.device) -> None:
        self.base_specialist.load(device)
        self.head = VarianceHead(min(self.cue.channels, MAX_CUE_CHANNELS) + AUXILIARY_CHANNELS)
        head_path = self.directory / HEAD_FILENAME
        load_state_strictly(self.head, read_checkpoint(head_path), head_path)
        self.head.to(device).eval()

    def __call__(self, images: Images) -> CueMap:
        original_images = Images(images.rgb.clone(), images.intrinsics)  # a specialist may normalize in place
        value, features = build_variance_features(original_images, add_default_variance(self.base_specialist(images)))
        return CueMap(value, self.head(features))
