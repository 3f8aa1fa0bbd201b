"""A run's fusion network together with its specialists, as one module from RGB to depth."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...common.errors import ConfigurationError, PluginError
from ...common.geometry.images import Size
from ...common.geometry.tensors import resample_maps
from ...pipeline.cache import Batch
from ...pipeline.extraction.cue_versions import build_cue_version
from ...specialists import registry
from ...specialists.core.base import CueMap
from ...specialists.core.cues import LOG_VARIANCE_RANGE, get_variance_key
from ...specialists.runner import load_specialist, run_specialists
from ..model.network import NetworkOutput
from ..model.refinement import Refinement
from ..runs.run import Run
from ..runs.specialist_loading import load_bundled_specialist


class EndToEndNetwork(nn.Module):
    """A run's specialists and fusion network.

    Args:
        run: The trained run.
        device: The device to load onto.
        prior: A depth model that supplies fine detail instead of the run's prior.
        size: If set, a second forward pass of the network serves as the prior. The first pass, at the training
            resolution, supplies metric scale.

    Attributes:
        network: The fusion network.
        specialists: The loaded specialists by cue name.
        refinement: The module that fuses the prior with the network's depth, if there is a prior.
        prior_specialist: The specialist that computes the prior, if any.
        prior_hash: The identity of `prior` or `size`. Empty if neither is set.

    Raises:
        ConfigurationError: `size` is combined with a prior.
        PluginError: A specialist is untrusted or cannot be loaded, or `prior` does not predict monocular depth.
        RunError: A specialist needs stereo pairs, or differs from the one that the run was trained with.
    """

    def __init__(self, run: Run, device: torch.device, prior: str | None = None, size: Size | None = None) -> None:
        super().__init__()
        self.network = run.load_network(device)
        self.specialists = {
            cue: load_bundled_specialist(version, run, device) for cue, version in run.read_record().cues.items()
        }
        self.refinement, self.prior_specialist = self.network.refinement, self.specialists.get("prior")
        self.prior_hash = ""
        if prior:
            self._load_prior(prior, device)
        if size and self.refinement:
            raise ConfigurationError(
                f"`size={size}` cannot be combined with a depth prior, which sets the output resolution."
            )
        if size:
            self.refinement, self.prior_hash = Refinement("metres").to(device), str(size)

    def _load_prior(self, prior: str, device: torch.device) -> None:
        version = build_cue_version("prior", *registry.pin_name(prior))
        if not version.cue.prior or version.stereo:
            raise PluginError(
                f"`prior={prior!r}` does not predict depth from one image. Declare its cue as thirdeye.METRIC_PRIOR or "
                "INVERSE_PRIOR."
            )
        self.prior_specialist = load_specialist(
            "prior", version.specialist, version.weights, device, version.revision, version.identity
        )
        self.refinement, self.prior_hash = Refinement(version.cue.prior).to(device), version.compute_fingerprint((0, 0))

    def compute_prior(self, rgb: Tensor, intrinsics: Tensor) -> CueMap:
        """Return the prior for `refinement`, from `rgb`, (B, 3, H, W) in [0, 1] at any size, and `intrinsics`."""
        if not self.prior_specialist:
            depth = self.network(self.compute_inputs(rgb, intrinsics)).log_depth.exp()
            return CueMap(depth, torch.zeros_like(depth))
        (output,) = run_specialists([self.prior_specialist], rgb, intrinsics)
        return CueMap(*(tensor.to(rgb.device) for tensor in output))

    def forward(self, rgb: Tensor, intrinsics: Tensor, memory: Tensor | None = None) -> tuple[NetworkOutput, Batch]:
        """Run the specialists and the fusion network, without refinement.

        Args:
            rgb: (B, 3, H, W) in [0, 1].
            intrinsics: (B, 4) fx, fy, cx, cy in pixels of `rgb`.
            memory: The working memory from the previous video frame, if any.

        Returns:
            The fusion network's output and its inputs.
        """
        batch = self.compute_inputs(rgb, intrinsics)
        return self.network(batch, memory), batch

    def compute_inputs(self, rgb: Tensor, intrinsics: Tensor, priors: Sequence[CueMap] = ()) -> Batch:
        """Run the specialists to compute the fusion network's inputs.

        Args:
            rgb: (B, 3, H, W) in [0, 1].
            intrinsics: (B, 4) fx, fy, cx, cy in pixels of `rgb`.
            priors: The result of `compute_prior` for each image. The run's own prior is then not run again.

        Returns:
            "image", "intrinsics", and each cue with its log-variance.
        """
        batch, outputs = {"image": rgb, "intrinsics": intrinsics}, {}
        if priors and not self.prior_hash:
            maps = [resample_maps(torch.cat(prior, 1), rgb.shape[2:]) for prior in priors]
            outputs["prior"] = CueMap(*torch.cat(maps).split(1, 1))
        remaining_specialists = {cue: specialist for cue, specialist in self.specialists.items() if cue not in outputs}
        outputs |= zip(
            remaining_specialists, run_specialists(remaining_specialists.values(), rgb, intrinsics), strict=True
        )
        for cue, (value, log_variance) in outputs.items():
            batch[cue] = value.to(rgb.device)
            batch[get_variance_key(cue)] = log_variance.to(rgb.device).clamp(*LOG_VARIANCE_RANGE)  # as in a cache
        return batch
