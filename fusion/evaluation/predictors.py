"""Sources of depth to score: a run, a cached prior, another model's files, and the mean depth map."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import torch

from ...common.device import select_device
from ...common.errors import CacheError, ConfigurationError, DataError, format_count, format_truncated_list
from ...common.geometry.images import uncrop_depth
from ...common.geometry.undistortion import get_undistortion
from ...common.progress import log
from ...pipeline.cache import Batch, Cache, FrameRecord, Reader
from ...pipeline.media.depth import read_depth
from ...specialists.core.cues import Cue, get_variance_key
from ..data.augment import SampleSpec
from ..data.loader import iterate_eval_batches, load_batches
from ..model.network import FusionNetwork
from ..model.postprocessing import postprocess_log_depth
from ..runs.bundle import require_adapted_cues
from ..runs.input_geometry import TrainingCamera, compute_network_camera
from ..runs.leakage import require_unseen_by_adapters
from ..runs.run import Run
from .recalibration import SwappedCue, recalibrate_swapped_cues, select_current_cues

BATCH_SIZE = 4
MAX_MEAN_DEPTH_FRAMES = 2000
MAX_ASPECT_RATIO_ERROR = 0.25


def resample_to_ground_truth(depth: np.ndarray, row: FrameRecord) -> np.ndarray:
    """Map `depth` from the cache's pinhole image to the pixels of the frame's ground truth."""
    if undistortion := get_undistortion(row.distorted_calibration, depth.shape[:2]):
        depth = undistortion.distort_map(depth)
    return uncrop_depth(depth, row.source_size, row.box, row.truth_size)


def _invert_depth(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", over="ignore"):
        return 1 / values


class Predictor:
    """A source of depth maps for cached frames.

    Attributes:
        fingerprints: The fingerprint of each input cue.
        swaps: The input cues whose specialists differ from those used in training.
        inverse: Whether its depth is the reciprocal of an inverse depth with unknown scale and shift.
    """

    fingerprints: Mapping[str, str] = {}
    swaps: Mapping[str, SwappedCue] = {}
    inverse = False

    def __call__(self, rows: Sequence[FrameRecord]) -> Iterator[np.ndarray]:
        """Yield, for each of `rows`, float32 metres over the whole source image at its ground truth's size."""
        raise NotImplementedError

    def read_cues(self, row: FrameRecord) -> list[tuple[Cue, np.ndarray, np.ndarray]]:
        """Return each input cue of `row` with its value, (C, h, w), and its reliability, (h, w) in [0, 1]."""
        return []


@dataclass(frozen=True)
class RunPredictor(Predictor):
    """A trained network that reads its cues from a cache.

    Attributes:
        network: The network, in evaluation mode.
        reader: The reader of the cached images and cues.
        cameras: The cameras seen in training, to whose range the focal length is clamped.
        device: The device of `network`.
        noise: The cues to replace with noise.
        perturb: A probe's transform of each input batch.
        mirror: Whether depth is averaged with that of the mirror image.
    """

    network: FusionNetwork
    reader: Reader
    cameras: list[TrainingCamera]
    device: torch.device
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    noise: Sequence[str] = ()
    perturb: Callable[[Batch], Batch] | None = None
    swaps: Mapping[str, SwappedCue] = field(default_factory=dict)
    mirror: bool = False

    @classmethod
    def from_run(
        cls,
        run: Run,
        cache: Cache,
        rows: Sequence[FrameRecord],
        current_cues: bool = False,
        noise: Sequence[str] = (),
        device: str | torch.device | None = None,
    ) -> Self:
        """Load the best weights of `run`.

        Args:
            run: The run to score.
            cache: The cache that holds the cues.
            rows: The frames that will be scored.
            current_cues: Use the cache's current cues, and recalibrate swapped ones on frames other than `rows`.
            noise: The cues to replace with noise.
            device: The torch device.

        Raises:
            ConfigurationError: If `noise` names a cue that the run does not take.
            RunError: If a current cue is missing or incompatible.
            CacheError: If the cache lacks a cue for some of `rows`, or has no frames for recalibration.
        """
        record, manifest, device = run.read_record(), cache.manifest, select_device(device)
        if unknown_cues := [cue for cue in noise if cue not in record.cues]:
            raise ConfigurationError(
                f"{run.directory} takes no cue {unknown_cues[0]!r}. `noise` must be one of its cues: "
                f"{', '.join(record.cues) or 'none'}."
            )
        if not record.finished:
            log.warning(f"{run.directory} has not finished training. Scoring its best checkpoint so far.")
        if current_cues:
            fingerprints, swaps = select_current_cues(run, cache)
            require_unseen_by_adapters(cache, rows, [swap.current for swap in swaps.values()])
        else:
            require_adapted_cues(run, cache)
            fingerprints, swaps = (
                {cue: version.compute_fingerprint(manifest.size) for cue, version in record.cues.items()},
                {},
            )
        reader = Reader(cache, rows, fingerprints)
        if superseded := [cue for cue, key in fingerprints.items() if manifest.cues.get(cue, key) != key]:
            log.info(
                f"Scoring on the versions of {', '.join(superseded)} that the run trained on. `current_cues` selects "
                "the cache's current versions."
            )
        network = run.load_network(device)
        swapped_cues = recalibrate_swapped_cues(network, swaps, run, cache, rows)
        return cls(network, reader, record.cameras, device, fingerprints, noise, swaps=swapped_cues)

    def with_mirror_averaging(self, cache: Cache, rows: Sequence[FrameRecord]) -> Self:
        """Return a copy that averages over the mirror image, with the mirrored views that `cache` has for `rows`."""
        mirrored = {}
        for cue, fingerprint in self.fingerprints.items():
            key = cache.manifest.versions[fingerprint].make_mirrored_version().compute_fingerprint(cache.manifest.size)
            if key in cache.versions and not cache.versions[key].find_missing_frames(rows):
                mirrored[cue] = key
        return replace(self, reader=Reader(cache, rows, dict(self.fingerprints), mirrored), mirror=True)

    def describe_mirror_averaging(self) -> str:
        """Return a note on the averaging, which names each cue whose mirrored view is approximated by a flip."""
        note = "Each prediction is the mean of those for the image and for its mirror image."
        flipped_cues = [
            cue.name
            for cue in self.reader.cue_declarations
            if cue.mirror_view and not self.reader.fields[cue.name].mirrored_storage
        ]
        if flipped_cues:
            note += f" The cache has no mirrored view of {', '.join(flipped_cues)}, so the unmirrored one is flipped."
        return note

    def __call__(self, rows: Sequence[FrameRecord]) -> Iterator[np.ndarray]:
        depths = self._predict_depths(rows, mirror=False)
        if self.mirror:
            pairs = zip(depths, self._predict_depths(rows, mirror=True), strict=True)
            depths = ((depth + mirrored_depth[:, ::-1]) / 2 for depth, mirrored_depth in pairs)
        return map(resample_to_ground_truth, depths, rows, strict=True)

    def _predict_depths(self, rows: Sequence[FrameRecord], mirror: bool) -> Iterator[np.ndarray]:
        """Yield the depth of each of `rows`, or of its mirror image, over the cached image."""
        noise = tuple((cue, 1.0) for cue in self.noise)
        specs = [SampleSpec(self.reader, row, mirror=mirror, noise=noise) for row in rows]
        plan = list(batched(specs, BATCH_SIZE, strict=False))
        for batch, batch_specs in zip(load_batches(plan, self.device), plan, strict=True):
            log_depth = self._predict_log_depth(batch, [spec.row for spec in batch_specs], mirror)
            yield from log_depth.exp()[:, 0].cpu().numpy()

    @torch.no_grad()
    def _predict_log_depth(self, batch: Batch, rows: Sequence[FrameRecord], mirror: bool = False) -> torch.Tensor:
        cameras = (compute_network_camera(row, self.reader.size, self.cameras) for row in rows)
        intrinsics, depth_factors = zip(*cameras, strict=True)
        batch["intrinsics"] = batch["intrinsics"].new_tensor(intrinsics)
        if mirror:
            batch["intrinsics"][:, 2] = self.reader.size[1] - 1 - batch["intrinsics"][:, 2]
        batch = self.perturb(batch) if self.perturb else batch
        log_factors = batch["intrinsics"].new_tensor(depth_factors).log()
        log_depth, refinement = self.network(batch).log_depth, self.network.refinement
        return postprocess_log_depth(
            self.network, log_depth, batch["intrinsics"], log_factors, refinement, batch.get("prior")
        )

    def read_cues(self, row: FrameRecord) -> list[tuple[Cue, np.ndarray, np.ndarray]]:
        (batch,) = iterate_eval_batches(self.reader, [row], torch.device("cpu"), 1, self.noise)
        cues = []
        for cue_input in self.network.cue_inputs:
            name = cue_input.cue.name
            # The gate itself saturates wherever the log-variance is below its centre, so a sigmoid is shown instead.
            reliability = (cue_input.centre.cpu() - batch[get_variance_key(name)][0, 0]).sigmoid()
            cues.append((cue_input.cue, batch[name][0].numpy(), reliability.numpy()))
        return cues


class PriorPredictor(Predictor):
    """The depth prior stored in `cache` under `fingerprint`, without refinement. It must cover `rows`."""

    def __init__(self, cache: Cache, rows: Sequence[FrameRecord], fingerprint: str) -> None:
        self.storage = cache.versions[fingerprint]
        self.inverse = self.storage.layer.cue.prior == "inverse"
        cache.require_frames([self.storage], rows)

    def __call__(self, rows: Sequence[FrameRecord]) -> Iterator[np.ndarray]:
        for row in rows:
            values = resample_to_ground_truth(self.storage.read([row])[0]["value"][0].astype(np.float32), row)
            yield _invert_depth(values) if self.inverse else values


class FilePredictor(Predictor):
    """Another model's predictions for `rows`, as ID.npy files in `directory`: depth, or its reciprocal if `inverse`."""

    def __init__(self, directory: Path, rows: Sequence[FrameRecord], inverse: bool = False) -> None:
        self.directory, self.inverse = directory, inverse
        if missing_paths := [str(path) for path in map(self._get_path, rows) if not path.is_file()]:
            raise DataError(
                f"{directory} lacks the prediction for {format_count(len(missing_paths))} of {len(rows)}: "
                f"{format_truncated_list(missing_paths, 3)}. Save each as ID.npy, in metres."
            )

    def _get_path(self, row: FrameRecord) -> Path:
        return self.directory / f"{row.id}.npy"

    def __call__(self, rows: Sequence[FrameRecord]) -> Iterator[np.ndarray]:
        predictions = map(self._read_prediction, rows)
        return map(_invert_depth, predictions) if self.inverse else predictions

    def _read_prediction(self, row: FrameRecord) -> np.ndarray:
        depth = read_depth(path := self._get_path(row))
        if depth.dtype.kind != "f" or not np.isfinite(depth).all():
            raise DataError(f"{path} contains integers, NaN or infinity. Save finite float metres.")
        depth = depth.astype(np.float32)
        if depth.shape == row.box[2:] != row.truth_size:  # KITTI models commonly predict only the KB crop
            return uncrop_depth(depth, row.source_size, row.box, row.truth_size)
        (height, width), (expected_height, expected_width) = depth.shape, row.truth_size
        if abs(width / height * expected_height / expected_width - 1) > MAX_ASPECT_RATIO_ERROR:
            raise DataError(
                f"{path} is {height}x{width}, which does not match the aspect ratio of its frame, "
                f"{expected_height}x{expected_width}. Save depth for the uncropped image."
            )
        return cv2.resize(depth, (expected_width, expected_height), interpolation=cv2.INTER_LINEAR)


class MeanDepthPredictor(Predictor):
    """The baseline that ignores the image: each pixel's mean depth over the training frames of `cache`."""

    def __init__(self, cache: Cache) -> None:
        rows = [row for row in cache.list_frames("train") if cache.depth.layer.compute_frame_digest(row)]
        sums, counts = np.zeros((2, *cache.manifest.size))
        stride = len(rows) // MAX_MEAN_DEPTH_FRAMES + 1
        for depth, valid_mask in cache.iterate_depth_maps(rows[::stride]):
            sums, counts = sums + depth * valid_mask, counts + valid_mask
        if not counts.any():
            raise CacheError(f"{cache.store} has no training depth to average. Omit `baseline`.")
        global_mean = sums.sum() / counts.sum()
        self.depth = np.where(counts > 0, sums / np.maximum(counts, 1), global_mean).astype(np.float32)

    def __call__(self, rows: Sequence[FrameRecord]) -> Iterator[np.ndarray]:
        return (resample_to_ground_truth(self.depth, row) for row in rows)
