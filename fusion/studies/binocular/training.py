"""`thirdeye binocular train`: resumable training of one variant, with the paper's recipe."""

import json
import math
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from ....common.atomic_io import require_replaceable, write_atomically
from ....common.device import autocast_to_half, get_half_dtype, select_device
from ....common.errors import ConfigurationError, RunError, translate_errors
from ....common.progress import create_progress_bar, log
from ....common.strict_model import StrictModel
from ....pipeline.cache import Cache
from ....specialists.binocular.network import BinocularConfig, BinocularNetwork, BinocularOutput
from ...runs.run import RUNS_DIRECTORY, Run
from .dataset import BATCH_SIZE, StereoBatch, StereoDataset, prepare_ring_cache

# Variant -> overrides of BinocularConfig.
VARIANTS: dict[str, dict[str, bool]] = {
    "standard": {},
    "monocular": {"binocular": False, "depth": False},
    "segmentation-only": {"depth": False},
    "no-lateral": {"lateral": False},
    "identical-trained": {"identical": True},
}
STEPS_PER_EPOCH = 32
EARLY_STOPPING_EPOCHS = 15  # training stops after this many epochs without a lower validation loss
SETTINGS_FILENAME = "binocular.json"
SUMMARY_FILENAME = "study.json"
REPORT_FILENAME = "report.html"


class ExperimentSettings(StrictModel):
    """The content of binocular.json, which applies to every variant of an experiment.

    Attributes:
        design: The network's config, before a variant's overrides.
        epochs: The maximum number of epochs.
        scenes: The maximum number of scenes per split, or None for all.
        seed: The seed of the initial weights and the batch order.
    """

    design: BinocularConfig = BinocularConfig()
    epochs: PositiveInt = 150
    scenes: PositiveInt | None = None
    seed: int = 0


SMALL_SETTINGS = ExperimentSettings(design=BinocularConfig(side=64, width=0.25), epochs=60)


def compute_loss(output: BinocularOutput, batch: StereoBatch) -> Tensor:
    """Return the loss of `output` for each pair of `batch`, (B,): each eye's mean cross-entropy plus the depth RMSE."""
    batch_size, eye_count = output.logits.shape[:2]
    logits = output.logits.movedim(2, -1).flatten(0, 3)
    pixel_losses = F.cross_entropy(logits, batch.classes[:, :eye_count].flatten(), reduction="none")
    segmentation_loss = pixel_losses.view(batch_size, eye_count, -1).mean(2).sum(1)
    if output.depth is None:
        return segmentation_loss
    depth_mse = (output.depth - batch.depth).square().mean((1, 2))
    return segmentation_loss + (depth_mse + 1e-12).sqrt()


class Experiment:
    """A directory of trained variants, with their shared settings and cache.

    Args:
        out: The directory. None selects runs/binocular, or runs/binocular-small if `small`.
        small: Whether a new experiment uses `SMALL_SETTINGS`.
        device: The torch device, or None to select one automatically.
        **overrides: Values of `epochs`, `scenes` or `seed`. None keeps the stored or default value.

    Raises:
        ConfigurationError: If `small` or `overrides` conflict with the settings stored in `out`.
        RunError: If the stored settings are corrupt.
    """

    def __init__(
        self, out: Path | None, small: bool = False, device: str | None = None, **overrides: int | None
    ) -> None:
        self.directory = out or RUNS_DIRECTORY / ("binocular-small" if small else "binocular")
        self.run = Run(self.directory)
        self.device = select_device(device)
        self._settings_path = self.directory / SETTINGS_FILENAME
        updates = {name: value for name, value in overrides.items() if value is not None}
        if self._settings_path.exists():
            self.settings = self._load_settings()
            self._require_matching_settings(small, updates)
        else:
            self._require_replaceable_outputs()
            self.settings = (SMALL_SETTINGS if small else ExperimentSettings()).model_copy(update=updates)

    @cached_property
    def cache(self) -> Cache:
        """The cache of the ring dataset. Missing frames are rendered on first access."""
        return prepare_ring_cache(self.directory / "ring.zarr", self.settings.design.side, self.settings.scenes)

    def get_weights_path(self, variant: str) -> Path:
        """Return the path of the weights of `variant` with the lowest validation loss."""
        return self.directory / f"{variant}.safetensors"

    def load_val_losses(self, variant: str) -> list[float]:
        """Return the validation loss of `variant` after each completed epoch."""
        path = self._get_checkpoint_path(variant)
        if not path.exists():
            return []
        _, metadata = self.run.load_tensors(path.name)
        return metadata["history"]

    def is_finished(self, val_losses: list[float]) -> bool:
        """Return whether training with the per-epoch `val_losses` has reached `epochs` or has stopped early."""
        if not val_losses:
            return False
        best_epoch = int(np.argmin(val_losses)) + 1
        return len(val_losses) >= min(self.settings.epochs, best_epoch + EARLY_STOPPING_EPOCHS)

    def train(self, variant: str) -> list[float]:
        """Train one variant, or resume its training, and save the weights with the lowest validation loss.

        Args:
            variant: A key of `VARIANTS`.

        Returns:
            The validation loss after each epoch.

        Raises:
            RunError: If the validation loss is not finite.
        """
        write_atomically(self._settings_path, json.dumps(self.settings.model_dump(), indent=2).encode())
        with ExitStack() as stack:
            self.run.acquire_lock(stack, f".{variant}.lock")
            val_losses = self.load_val_losses(variant)
            if self.is_finished(val_losses):
                return val_losses
            with torch.random.fork_rng([]):
                torch.manual_seed(self.settings.seed)
                network = BinocularNetwork(self.settings.design.model_copy(update=VARIANTS[variant]))
            network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            log.info(f"Training {variant} ({self.device}).")
            return self._run_epochs(variant, network, val_losses)

    @cached_property
    def _train_and_val_datasets(self) -> tuple[StereoDataset, StereoDataset]:
        return StereoDataset(self.cache, "train", self.device), StereoDataset(self.cache, "val", self.device)

    def _get_checkpoint_path(self, variant: str) -> Path:
        """Return the path of the latest weights and optimizer state of `variant`."""
        return self.directory / f"{variant}.last.safetensors"

    def _load_settings(self) -> ExperimentSettings:
        with translate_errors(f"{self._settings_path} is corrupt", "Use a new `out`.", error_type=RunError):
            return ExperimentSettings.model_validate_json(self._settings_path.read_bytes())

    def _require_matching_settings(self, small: bool, updates: dict[str, int]) -> None:
        """Raise ConfigurationError if `small` or a value in `updates` differs from the stored settings."""
        conflicts = [
            f"`{name}={value}` differs from {name}={getattr(self.settings, name)}"
            for name, value in updates.items()
            if value != getattr(self.settings, name)
        ]
        design = self.settings.design
        if small and design != SMALL_SETTINGS.design:
            conflicts.append(f"`small=True` conflicts with side={design.side}, width={design.width}")
        if conflicts:
            raise ConfigurationError(f"{' and '.join(conflicts)} in {self._settings_path}. Use a new `out`.")

    def _require_replaceable_outputs(self) -> None:
        """Raise if an output of a new experiment would replace a file that ThirdEye did not write."""
        paths = [
            path
            for variant in VARIANTS
            for path in (self.get_weights_path(variant), self._get_checkpoint_path(variant))
        ]
        require_replaceable([*paths, self.directory / SUMMARY_FILENAME, self.directory / REPORT_FILENAME])

    def _run_epochs(self, variant: str, network: BinocularNetwork, val_losses: list[float]) -> list[float]:
        """Train `network` until `is_finished`, and return `val_losses` extended by the new epochs."""
        train_dataset, val_dataset = self._train_and_val_datasets
        checkpoint_name = self._get_checkpoint_path(variant).name
        viewing = "identical" if network.config.identical else "standard"
        image_size = network.config.side
        fitted_on = [f"ring: {len(train_dataset)} training pairs at {image_size}x{image_size}"]
        optimizer = torch.optim.Adam(network.parameters(), lr=1e-3, eps=1e-7, fused=True)
        get_optimizer_state = optimizer.state.__getitem__
        scaler = torch.amp.GradScaler(self.device.type, enabled=get_half_dtype(self.device) == torch.float16)
        if val_losses:
            self.run.load_checkpoint(checkpoint_name, network, get_optimizer_state)

        def compute_batch_losses(batch: StereoBatch) -> Tensor:
            with autocast_to_half(self.device):
                return compute_loss(network(*batch.images.unbind(1)), batch)

        with create_progress_bar(variant, self.settings.epochs, "epoch", len(val_losses)) as progress_bar:
            while not self.is_finished(val_losses):
                epoch_index = len(val_losses)
                network.train()
                permutation = np.random.default_rng([self.settings.seed, epoch_index]).permutation(len(train_dataset))
                # np.resize truncates or repeats the permutation to fill the epoch.
                for indices in np.resize(permutation, (STEPS_PER_EPOCH, BATCH_SIZE)).tolist():
                    optimizer.zero_grad()
                    loss = compute_batch_losses(train_dataset.get_batch(indices, viewing)).mean()
                    scaler.scale(loss).backward()
                    scaler.step(optimizer)
                    scaler.update()

                network.eval()
                with torch.no_grad():
                    batch_losses = [compute_batch_losses(batch) for batch in val_dataset.iterate_batches(viewing)]
                val_loss = torch.cat(batch_losses).mean().item()
                if not math.isfinite(val_loss):
                    raise RunError(
                        f"Training of the variant {variant!r} diverged: the validation loss is {val_loss} in epoch "
                        f"{epoch_index + 1} with `seed={self.settings.seed}`. Use another `seed` and a new `out`."
                    )
                val_losses.append(val_loss)
                if val_loss == min(val_losses):
                    network.save_checkpoint(self.get_weights_path(variant), fitted_on)
                self.run.save_checkpoint(checkpoint_name, network, get_optimizer_state, {"history": val_losses})
                progress_bar.set_postfix(val_loss=f"{val_loss:.4f}", refresh=False)
                progress_bar.update()
        return val_losses
