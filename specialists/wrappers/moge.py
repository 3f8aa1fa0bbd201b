"""MoGe-2, from its official ONNX file. One forward pass gives metric depth, a sky mask and normals."""

import math
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.errors import PluginError
from ...common.geometry.tensors import resample_maps
from ...common.onnx_runtime import import_onnxruntime
from ..core.base import Images, Specialist
from ..core.cues import METRIC_PRIOR, NORMALS, PRIOR_SKY_DEPTH
from ..core.weights import compute_sha256, download_from_hub
from .onnx_session import OnnxSession

PARAMETER_COUNTS = {"moge-2-s": 35_000_000, "moge-2-b": 104_000_000, "moge-2-l": 331_000_000}
CUES = {cue.name: cue for cue in (METRIC_PRIOR, NORMALS)}
FORMER_OWNER = "Ruicheng"  # of the hub repositories
TOKEN_COUNT = 1800  # the model accepts 1,200 to 3,600
SHIFT_GRID_SIZE = 64  # the depth shift is estimated from a square grid of points with this side
SHIFT_ITERATIONS = 20
_open_session = cache(OnnxSession)


def estimate_depth_shift(points: Tensor, valid_mask: Tensor) -> Tensor:
    """Estimate the offset along z that makes an affine-invariant point map project onto its own pixels.

    The focal length is also unknown, but has a closed-form solution for each shift.

    Args:
        points: (3, H, W): x right, y down, z forward.
        valid_mask: (H, W) bool: the pixels that have a point.

    Returns:
        The scalar to add to z, in the unit of `points`.
    """
    half_diagonal = math.hypot(*valid_mask.shape) / 2
    v, u = ((torch.arange(side) + 0.5 - side / 2) / half_diagonal for side in valid_mask.shape)
    maps = torch.cat([points, torch.stack([*torch.meshgrid(u, v, indexing="xy"), valid_mask.float()])])
    samples = F.interpolate(maps[None], (SHIFT_GRID_SIZE, SHIFT_GRID_SIZE))[0].flatten(1).double()
    xy, z, uv, validity = samples.split([2, 1, 2, 1])
    xy, uv, z = torch.where(validity > 0, xy, 0), uv * validity, torch.where(validity > 0, z, math.inf)
    min_z = z.min().nan_to_num(posinf=1)
    # Gauss-Newton on the logarithm of the minimum depth, which keeps every point in front of the camera.
    min_depth = torch.where(min_z > 0, min_z, 1)
    for _ in range(SHIFT_ITERATIONS):
        depth = z - min_z + min_depth
        projected = xy / depth
        squared_norm = projected.square().sum() + 1e-30
        focal = (projected * uv).sum() / squared_norm
        jacobian = -focal * projected * min_depth / depth
        # Project out the component that a change of focal length absorbs.
        jacobian = jacobian - projected * (jacobian * projected).sum() / squared_norm
        residual = uv - focal * projected
        log_step = (jacobian * residual).sum() / (jacobian.square().sum() + 1e-9)
        min_depth = min_depth * log_step.clamp(-1, 1).exp()
    return (min_depth - min_z).float()


class MogeSpecialist(Specialist):
    """A metric depth prior or normals from MoGe-2.

    Args:
        name: "moge-2-s", "moge-2-b" or "moge-2-l".
        cue: "prior" or "normals".
        weights: The ONNX file. By default it is downloaded.
    """

    licence = "CC-BY-NC-SA-4.0"  # of the weights; the publisher's code is MIT
    variance = "none"

    def __init__(self, name: str, cue: str, weights: Path | None = None) -> None:
        super().__init__(weights)
        self.name, self.cue, self.parameters = name, CUES[cue], PARAMETER_COUNTS[name]
        self.repo = f"microsoft/moge-2-vit{name[-1]}-normal-onnx"
        self.source = f"huggingface.co/{self.repo}"

    def _fetch_model_path(self) -> Path:
        from huggingface_hub import try_to_load_from_cache

        if self.weights:
            return self.weights
        # Existing caches and runs recorded the hash of the file that was downloaded from the former repository.
        former_repo = self.repo.replace("microsoft/", f"{FORMER_OWNER}/")
        if isinstance(cached_path := try_to_load_from_cache(former_repo, "model.onnx"), str):
            return Path(cached_path)
        return download_from_hub(
            self.repo, "model.onnx", f"Download it, and pass it as `weights={{{self.cue.name!r}: 'FILE'}}`."
        )

    def identity(self) -> dict[str, str]:
        import_onnxruntime(self.name)
        return {"weights": compute_sha256(self._fetch_model_path())}

    def load(self, device: torch.device) -> None:
        model_path = self._fetch_model_path()
        self.session, self.sha256 = _open_session(model_path, device), compute_sha256(model_path)
        if (len(self.session.input_shapes), len(self.session.output_names)) != (2, 4):
            raise PluginError(f"{model_path} is not MoGe-2 with normals. Use the model.onnx of {self.source}.")

    def _run_model(self, images: Images) -> list[Tensor]:
        """Return the points and normals, each (B, H, W, 3), the validity, (B, H, W), and the metric scales, (B,)."""
        frame_outputs = (
            self.session([rgb, torch.tensor(TOKEN_COUNT)], self.session.output_names) for rgb in images.rgb.split(1)
        )
        return list(map(torch.cat, zip(*frame_outputs, strict=True)))

    def __call__(self, images: Images) -> Tensor:
        points, normals, validity, scales = images.shared(self.sha256, lambda: self._run_model(images))
        if self.cue == NORMALS:
            normals = resample_maps(normals.permute(0, 3, 1, 2), NORMALS.grid(*images.size))
            return F.normalize(normals, dim=1).to(images.rgb)
        points, valid_masks = points.permute(0, 3, 1, 2), validity > 0.5
        shifts = torch.stack([estimate_depth_shift(*frame) for frame in zip(points, valid_masks, strict=True)])
        depth = (points[:, 2] + shifts[:, None, None]) * scales.reshape(-1, 1, 1)
        depth = torch.where(valid_masks & (depth > 0), depth.clamp(max=PRIOR_SKY_DEPTH), PRIOR_SKY_DEPTH)
        return depth[:, None].to(images.rgb)
