"""Base class of the third-party specialists: checkpoint loading and variance estimation."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ...common.atomic_io import write_atomically
from ...common.errors import ConfigurationError, PluginError, translate_errors
from ..core.base import CueMap, Images
from ..core.variance import MIRRORED_VIEWS, FittableSpecialist, HeadOutput, VarianceHead, compute_mirror_log_variance
from ..core.weights import compute_sha256, load_state_strictly, read_checkpoint, read_metadata

FITTED_HEAD = "fitted variance head"
OFFLINE_HINT = "`preset='classical'` needs no download."


def get_checkpoint_entry(checkpoint: dict[str, Any], key: str, path: Path) -> dict[str, Any]:
    """Return the dict under `key` in `checkpoint`, or raise a PluginError that names the checkpoint's `path`."""
    entry = checkpoint.get(key)
    if not isinstance(entry, dict):
        raise PluginError(f"{path} has no {key!r} entry. Use the checkpoint as its authors released it.")
    return entry


class PublishedSpecialist[Network: nn.Module](FittableSpecialist):
    """A specialist that loads either its authors' checkpoints or the single file that `save_fitted` wrote.

    None of these networks outputs a variance. A fitted file adds a variance head. Without one, the variance is a
    training-free estimate.

    Attributes:
        network_factory: Builds the network from the keyword arguments that are stored in a fitted file.
        penultimate_channels: The number of input channels of the variance head.
        download_hint: A sentence that tells the user where to download the weights.
        unfitted_variance: The name of the training-free estimate, which is recorded in the cache.
        network: The network, after `load`.
        variance_head: The fitted variance head after `load`, or None for the authors' checkpoints.
    """

    network_factory: Callable[..., Network]
    penultimate_channels: int
    download_hint: str
    unfitted_variance = MIRRORED_VIEWS

    network: Network
    variance_head: VarianceHead | None = None

    @property
    def variance(self) -> str:  # type: ignore[override]
        return FITTED_HEAD if self._read_fit_metadata() else self.unfitted_variance

    def identity(self) -> dict[str, str]:
        return {"weights": "+".join(compute_sha256(path) for path in self._find_weight_files())}

    def fitted_on(self) -> list[str]:
        return self._read_fit_metadata().get("fitted_on", [])

    def load(self, device: torch.device) -> None:
        paths = self._find_weight_files()
        if metadata := self._read_fit_metadata():
            (path,) = paths
            self._build_network(metadata["settings"], path)
            self.variance_head = VarianceHead(self.penultimate_channels)
            load_state_strictly(self._combine_with_head(self.variance_head), read_checkpoint(path), path, assign=True)
            self.variance_head.to(device, torch.float32).eval().requires_grad_(False)
        else:
            self._load_published_weights(paths)
        self.network.to(device, torch.float32).eval().requires_grad_(False)

    def __call__(self, images: Images) -> CueMap:
        prediction = self.predict(images)
        if self.variance_head is None:
            return CueMap(prediction.value, self._estimate_log_variance(images, prediction))
        return CueMap(prediction.value, self.variance_head(prediction.penultimate))

    def save_fitted(self, head: VarianceHead, fitted_on: list[str], path: Path) -> None:
        """Write the network and its variance head to one file, which can be passed as `weights`.

        Args:
            head: The fitted variance head.
            fitted_on: A description of each dataset that `head` was fitted on.
            path: The output file.

        Raises:
            ConfigurationError: If the suffix of `path` is not .safetensors.
        """
        if path.suffix.lower() != ".safetensors":
            raise ConfigurationError(f"`path` must have the suffix .safetensors, got {str(path)!r}.")
        state_dict = self._combine_with_head(head).state_dict()
        # cuDNN stores an LSTM's weights in one buffer and safetensors rejects shared memory, so each tensor is copied.
        tensors = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in state_dict.items()}
        metadata = {"specialist": self._class_name, "settings": self._network_kwargs, "fitted_on": fitted_on}
        encoded_metadata = {key: json.dumps(value) for key, value in metadata.items()}
        write_atomically(path, safetensors.torch.save(tensors, encoded_metadata))

    def _resolve_published_paths(self) -> list[Path]:
        """Return the paths of the authors' checkpoints, from `weights` or the hub. They need not exist."""
        raise NotImplementedError

    def _load_published_weights(self, paths: list[Path]) -> None:
        """Call `_build_network`, then load the checkpoints at `paths` into `network`."""
        raise NotImplementedError

    def _estimate_log_variance(self, images: Images, prediction: HeadOutput) -> Tensor:
        """Return a training-free log-variance, (B, 1, h, w), for the `prediction` on `images`."""
        return compute_mirror_log_variance(
            self.cue, images, prediction.value, lambda mirrored: self.predict(mirrored).value
        )

    @property
    def _class_name(self) -> str:
        return type(self).__name__

    @property
    def _missing_weights_hint(self) -> str:
        return f"{self.download_hint} {OFFLINE_HINT}"

    def _combine_with_head(self, head: VarianceHead) -> nn.Module:
        """Return a module of `network` and `head`, whose state dict is the content of a fitted file."""
        return nn.ModuleDict({"network": self.network, "variance": head})

    def _build_network(self, network_kwargs: dict[str, Any], path: Path) -> None:
        """Set `network` from the `network_kwargs` that were read from the checkpoint at `path`."""
        failure = f"Cannot build the {self._class_name} that {path} describes"
        with (
            translate_errors(failure, self.download_hint, (TypeError, ValueError), error_type=PluginError),
            torch.device("meta"),  # without storage, a network whose weights were never loaded cannot run
        ):
            self.network = self.network_factory(**network_kwargs)
        self._network_kwargs = network_kwargs

    def _find_weight_files(self) -> list[Path]:
        """Return the fitted file or the authors' checkpoints. Raise ConfigurationError if one is missing."""
        if self.weights and self._read_fit_metadata():
            return [self.weights]
        paths = self._resolve_published_paths()
        for path in paths:
            if not path.is_file():
                raise ConfigurationError(
                    f"{self._class_name} weights not found: {path} is not a file. {self._missing_weights_hint}"
                )
        return paths

    def _read_fit_metadata(self) -> dict[str, Any]:
        """Return the metadata that `save_fitted` wrote to `weights`, or {} for the authors' checkpoints."""
        if not (self.weights and self.weights.suffix.lower() == ".safetensors" and self.weights.is_file()):
            return {}
        encoded_metadata = read_metadata(self.weights)
        if "fitted_on" not in encoded_metadata:
            return {}
        try:
            metadata = {key: json.loads(encoded_metadata[key]) for key in ("specialist", "settings", "fitted_on")}
        except KeyError, ValueError:
            metadata = {}
        if metadata.get("specialist") != self._class_name:
            raise PluginError(
                f"{self.weights} was not fitted for {self._class_name}. Select the specialist that it was fitted for, "
                f"or run `thirdeye specialists fit` for {self._class_name}."
            )
        return metadata
