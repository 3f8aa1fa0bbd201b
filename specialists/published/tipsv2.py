"""Normals from TIPSv2's DPT head, through transformers. Its axes are undocumented, so `load` measures them."""

import importlib.util
import math
from itertools import permutations, product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.errors import ConfigurationError, PluginError, ResourceError, format_truncated_list, translate_errors
from ...common.geometry.tensors import compute_rays, resample_maps
from ..core.base import CueMap, Images, Specialist
from ..core.cues import NORMALS
from ..core.variance import MIRRORED_VIEWS, compute_mirror_log_variance
from ..core.weights import compute_sha256, download_from_hub
from .base import OFFLINE_HINT

HUB_REPO = "google/tipsv2-b14-dpt"
CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAME = "model.safetensors"
DOWNLOAD_HINT = (
    f"Download {CONFIG_FILENAME} and {WEIGHTS_FILENAME} from huggingface.co/{HUB_REPO} and pass "
    "`weights={'normals': 'DIRECTORY'}`."
)
MISSING_PACKAGE_MESSAGE = "normals=tipsv2 needs transformers 5.27 or later. Run: pip install -U transformers"
MAX_ERROR_DEGREES = 35.0  # mean angular error of the best axis permutation
MIN_MARGIN_DEGREES = 10.0  # between the errors of the best and second-best permutations


def settle_axes(predicted: Tensor, true: Tensor) -> Tensor:
    """Find the signed axis permutation that best aligns predicted normals with the ground truth.

    Args:
        predicted: Normals in unknown axes, (N, 3).
        true: Ground-truth normals, (N, 3).

    Returns:
        The matrix P, (3, 3), that minimizes the mean angle between `predicted @ P.T` and `true`.

    Raises:
        ValueError: If that angle exceeds `MAX_ERROR_DEGREES`, or a second permutation is within `MIN_MARGIN_DEGREES`.
    """
    orders_and_signs = product(permutations(range(3)), product((1, -1), repeat=3))
    matrices = [torch.eye(3)[list(order)] * torch.tensor(signs) for order, signs in orders_and_signs]
    candidates = torch.stack(matrices).to(predicted)
    cosines = torch.einsum("pij,nj,ni->pn", candidates, F.normalize(predicted, dim=1), F.normalize(true, dim=1))
    mean_errors = cosines.clamp(-1, 1).acos().mean(1).rad2deg()
    sorted_errors, ranking = mean_errors.sort()
    best_error, second_error = sorted_errors[:2].tolist()
    if not (best_error <= MAX_ERROR_DEGREES and second_error - best_error >= MIN_MARGIN_DEGREES):
        raise ValueError(
            f"the best axis permutation must have a mean error of at most {MAX_ERROR_DEGREES:.0f} degrees and a margin "
            f"of {MIN_MARGIN_DEGREES:.0f} over the second best, got errors of {best_error:.0f} and {second_error:.0f}"
        )
    return candidates[ranking[0]]


def render_room_corner(image_size: int) -> tuple[Tensor, Tensor]:
    """Render a tiled floor and two panelled walls, as a test image with known normals.

    Args:
        image_size: The height and width in pixels.

    Returns:
        The image in [0, 1], and its unit normals (x right, y down, z forward). Both are (1, 3, H, W).
    """
    render_size = 2 * image_size  # 2x supersampling
    focal, center = 0.85 * render_size, (render_size - 1) / 2
    intrinsics = torch.tensor([[focal, focal, center, center]])
    camera_rays = compute_rays(intrinsics, (render_size, render_size))[0].permute(1, 2, 0)

    # The camera is rotated right and down by unequal angles, so that no axis permutation maps the faces to each other.
    yaw, pitch = math.radians(25), math.radians(15)
    yaw_rotation = torch.tensor([[math.cos(yaw), 0, math.sin(yaw)], [0, 1, 0], [-math.sin(yaw), 0, math.cos(yaw)]])
    pitch_rotation = torch.tensor(
        [[1, 0, 0], [0, math.cos(pitch), math.sin(pitch)], [0, -math.sin(pitch), math.cos(pitch)]]
    )
    camera_to_room = yaw_rotation @ pitch_rotation
    room_rays = camera_rays @ camera_to_room.T

    face_distances = torch.tensor([1.4, 1.4, 4.0])  # metres to the right wall, the floor and the far wall
    depth, face_index = (face_distances / room_rays.clamp(min=1e-6)).min(2)
    corner_offset = face_distances - room_rays * depth[..., None]
    tangent_mask = 1 - F.one_hot(face_index, 3)  # selects the two axes that lie in the face
    is_floor = face_index == 1

    tile_sizes = torch.tensor([[1.0, 0.9, 0.6], [0.4, 1.0, 0.4], [0.6, 0.9, 1.0]])  # metres, by face and axis
    tile_coordinates = corner_offset / tile_sizes[face_index]
    is_seam = ((tile_coordinates.frac() < 0.04) * tangent_mask).any(2)
    checkerboard = (tile_coordinates.floor() * tangent_mask).sum(2) % 2
    is_baseboard = ~is_floor & (corner_offset[..., 1] < 0.1)
    ambient_occlusion = (1 - 0.3 * tangent_mask * (-corner_offset / 0.25).exp()).prod(2)
    tile_contrast = torch.where(is_floor, 0.3, 0.05)
    shading = ambient_occlusion * (1 - 0.35 * is_seam) * (1 - tile_contrast * checkerboard) * (1 - is_baseboard / 2)

    face_colors = torch.tensor([[0.74, 0.71, 0.65], [0.66, 0.48, 0.32], [0.9, 0.87, 0.8]])
    rgb_and_normals = torch.cat([face_colors[face_index] * shading[..., None], -camera_to_room[face_index]], 2)
    rgb, normals = resample_maps(rgb_and_normals.permute(2, 0, 1)[None], (image_size, image_size)).split(3, 1)
    return rgb, F.normalize(normals, dim=1)


class Tipsv2(Specialist):
    """TIPSv2-DPT as the normals specialist. `weights` is a directory written by transformers' `save_pretrained`."""

    cue = NORMALS
    variance = MIRRORED_VIEWS
    parameters = 110_200_000
    licence = "Apache-2.0"
    source = f"huggingface.co/{HUB_REPO}"

    def identity(self) -> dict[str, str]:
        return {path.name: compute_sha256(path) for path in self._find_model_files()}

    def load(self, device: torch.device) -> None:
        directory = self._find_model_files()[0].parent
        self.model = _load_model(directory).to(device).eval().requires_grad_(False)
        image_size = self.model.config.backbone_config.image_size
        self.input_size = (image_size, image_size) if isinstance(image_size, int) else tuple(image_size)

        rgb, ground_truth = (tensor.to(device) for tensor in render_room_corner(self.input_size[0]))
        predicted = self._predict_in_model_axes(rgb, ground_truth.shape[2:])
        failure = f"Cannot determine the axes of the normals that {directory} predicts for a rendered room"
        hint = "Use trained TIPSv2-DPT weights, or select another specialist for normals."
        with translate_errors(failure, hint, error_type=PluginError):
            self.model_to_camera = settle_axes(predicted[0].flatten(1).T, ground_truth[0].flatten(1).T)

    def __call__(self, images: Images) -> CueMap:
        normals = self._predict_normals(images)
        return CueMap(normals, compute_mirror_log_variance(self.cue, images, normals, self._predict_normals))

    def _predict_normals(self, images: Images) -> Tensor:
        """Return the unit normals of `images` in camera axes, (B, 3, h, w)."""
        normals = self._predict_in_model_axes(images.rgb, self.cue.grid(*images.size))
        return torch.einsum("ij,bjhw->bihw", self.model_to_camera, normals)

    def _predict_in_model_axes(self, rgb: Tensor, output_size: tuple[int, ...]) -> Tensor:
        """Return the unit normals, (B, 3, *output_size), of `rgb`, (B, 3, H, W) in [0, 1]."""
        normals = self.model(resample_maps(rgb, self.input_size)).normals  # the model takes no mean normalization
        return F.normalize(resample_maps(F.normalize(normals, dim=1), output_size), dim=1)

    def _find_model_files(self) -> list[Path]:
        """Return the config file, followed by the weight files. A local directory can hold several shards."""
        if importlib.util.find_spec("transformers") is None:  # checked first, to avoid a useless download
            raise ResourceError(MISSING_PACKAGE_MESSAGE)
        hint = f"{DOWNLOAD_HINT} {OFFLINE_HINT}"
        if self.weights is None:
            return [download_from_hub(HUB_REPO, name, hint) for name in (CONFIG_FILENAME, WEIGHTS_FILENAME)]
        config_path = self.weights / CONFIG_FILENAME
        shard_paths = sorted(self.weights.glob("model*.safetensors"))
        if not (config_path.is_file() and shard_paths):
            raise ConfigurationError(
                f"{self.weights} is not a directory that contains {CONFIG_FILENAME} and model*.safetensors. {hint}"
            )
        return [config_path, *shard_paths]


def _load_model(directory: Path) -> Any:
    """Load the normal estimation model from `directory`. Raise PluginError if it is corrupt or incomplete."""
    try:
        from transformers import Tipsv2DptForNormalEstimation
    except ImportError as error:
        raise ResourceError(MISSING_PACKAGE_MESSAGE) from error
    # from_pretrained raises the exception types of transformers, json, safetensors and other libraries.
    with translate_errors(f"Cannot load {directory} as TIPSv2-DPT", DOWNLOAD_HINT, Exception, error_type=PluginError):
        model_and_info: Any = Tipsv2DptForNormalEstimation.from_pretrained(
            directory, dtype=torch.float32, use_safetensors=True, local_files_only=True, output_loading_info=True
        )
    model, loading_info = model_and_info
    # transformers initializes missing tensors randomly. Unexpected keys are allowed: they belong to the other heads.
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise PluginError(
            f"{directory} is missing the tensors {format_truncated_list(missing_keys, 3)}. {DOWNLOAD_HINT}"
        )
    return model
