"""Forgetting when one domain follows another (§6.5): in the weights by training, and in the memory at inference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import torch

from ...common.errors import CacheError
from ...common.sampling import sample_evenly
from ...common.trust import require_trusted_code
from ...pipeline.cache import Batch, Cache, FrameRecord, Reader
from ..data.loader import iterate_eval_batches
from ..evaluation.predictors import RunPredictor
from ..runs.run import Run
from ..training.train import train
from .hooks import attach_memory_hook
from .temporal_probes import compute_drift, run_sequence

STREAM_COUNT = 4
PHASE_LENGTH = 4  # frames


@dataclass
class DomainSwitchResult:
    """The carried memory's response to frames of another domain, against further frames of the probed cache.

    Attributes:
        eta_same_domain: The mean write gate on the further frames of the probed cache.
        eta_other_domain: The mean write gate on the frames of the other domain.
        drift: For each frame after the return to the probed cache, the mean absolute difference in log depth between
            the two histories.
    """

    eta_same_domain: float
    eta_other_domain: float
    drift: list[float]


class NextDomain:
    """A second cache that follows a run's own domain.

    Args:
        cache: The second domain's cache.
        predictor: The run's predictor on the probed cache.

    Raises:
        CacheError: `cache` has no training frames, or lacks a cue version that `predictor` takes.
    """

    def __init__(self, cache: Cache, predictor: RunPredictor) -> None:
        self.cache, self.predictor, self.rows = cache, predictor, cache.list_frames("train")
        if not self.rows:
            raise CacheError(f"{cache.store} has no training frames. Give another `next_cache`.")
        self.fingerprints = {
            cue: storage.layer.version.compute_fingerprint(cache.manifest.size)
            for cue, storage in predictor.reader.cues.items()
        }
        self.reader = Reader(cache, self.rows, self.fingerprints)

    def continue_training(self, run: Run, directory: Path, step_count: int) -> tuple[RunPredictor, float | None]:
        """Train a copy of `run` in `directory` for `step_count` steps on this domain, with the recipe of `run`.

        Returns:
            A predictor of the result on the probed cache, and its validation AbsRel on this domain, if any.

        Raises:
            PluginError: The recipe names untrusted code.
        """
        recipe = run.read_record().recipe
        for code_name in recipe.custom_code_names:  # `train` trusts the code of the recipe that it is given
            require_trusted_code(code_name, run.directory)
        recipe = recipe.apply_changes({"steps": step_count, "input_cues": sorted(self.fingerprints), "without": ()})
        device = self.predictor.device
        with torch.enable_grad():
            trained = train(
                self.cache.store.location, directory, recipe, run.name, cues=self.fingerprints, device=device
            )
        return replace(self.predictor, network=Run(directory).load_network(device)), trained.val_abs_rel

    def _load_streams(self, reader: Reader, rows: Sequence[FrameRecord], length: int) -> list[Batch]:
        """Return `length` batches, each with one of `rows` per stream. Rows repeat if there are too few."""
        frame_count = length * STREAM_COUNT
        sampled_rows = list(islice(cycle(sample_evenly(rows, frame_count)), frame_count))
        return list(iterate_eval_batches(reader, sampled_rows, self.predictor.device, STREAM_COUNT))

    def probe_domain_switch(self, rows: Sequence[FrameRecord]) -> DomainSwitchResult:
        """Carry the memory over `rows` of the probed cache, then over frames of either domain, then over `rows`."""
        network = self.predictor.network
        first_batches, middle_batches, last_batches = (
            self._load_streams(self.predictor.reader, rows[phase::3] or rows, PHASE_LENGTH) for phase in range(3)
        )
        _, initial_memory = run_sequence(network, first_batches)
        write_gates: list[float] = []
        mean_write_gates, log_depths = [], []
        for batches in middle_batches, self._load_streams(self.reader, self.rows, PHASE_LENGTH):
            write_gates.clear()
            with attach_memory_hook(network, "write_gate", lambda eta: write_gates.append(float(eta.mean()))):
                _, memory = run_sequence(network, batches, initial_memory)
            mean_write_gates.append(sum(write_gates) / len(write_gates))
            for batch in last_batches:
                log_depth, memory = run_sequence(network, [batch], memory)
                log_depths.append(log_depth)
        drift = list(map(compute_drift, log_depths[:PHASE_LENGTH], log_depths[PHASE_LENGTH:], strict=True))
        return DomainSwitchResult(mean_write_gates[0], mean_write_gates[1], drift)
