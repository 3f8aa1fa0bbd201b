"""The trials of an ablation. Each trains one run and stores its score, independently of the others."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ... import __version__
from ...common.atomic_io import write_atomically
from ...common.hashing import compute_digest
from ...pipeline.cache import Cache
from ..evaluation.benchmark import Benchmark
from ..evaluation.metrics import METRIC_LABELS
from ..evaluation.predictors import RunPredictor
from ..evaluation.scores import FrameScore, Score
from ..runs.recipe import Recipe
from ..runs.run import Run
from ..training.train import train
from ..training.trainer import Callback


@dataclass(frozen=True)
class Trial:
    """One seed of one arm.

    Attributes:
        run: The run directory.
        recipe: The complete recipe.
        cues: The fingerprint of a cue that the arm swaps or adds, by name.
        is_trained: Whether the run has finished, and needs at most its score.
    """

    run: Run
    recipe: Recipe
    cues: dict[str, str]
    is_trained: bool = False


class TrialScorer:
    """Scores runs on `benchmark`, which has one protocol. Each score is stored in its run, and computed only once."""

    def __init__(self, benchmark: Benchmark) -> None:
        self.benchmark = benchmark
        (self._protocol,) = benchmark.protocols
        self._benchmark_digest = compute_digest(
            __version__,
            self._protocol.describe(),
            benchmark.cache.compute_content_digest(benchmark.rows),
            [row.truths for row in benchmark.rows],
            list(METRIC_LABELS),
        )

    def get_score_path(self, run: Run) -> Path:
        """Return the file that holds the score of `run` on this benchmark."""
        key = compute_digest(run.read_record().model_dump_json(), self._benchmark_digest)
        return run.directory / f"scores-{key}.json"

    def load_score(self, run: Run) -> Score | None:
        """Return the stored score of `run`, or None if it is missing or corrupt."""
        rows_by_id = {row.id: row for row in self.benchmark.rows}
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored_frames, ids_without_ground_truth, unlisted_ids = json.loads(self.get_score_path(run).read_bytes())
            frames = [FrameScore(rows_by_id[frame_id], *values) for frame_id, *values in stored_frames]
            split_frames = self._protocol.count_split_frames(self.benchmark.rows)
            return Score(self._protocol, split_frames, frames, ids_without_ground_truth, unlisted_ids)
        return None

    def load_predictor(self, run: Run, device: str | None) -> RunPredictor:
        """Return the predictor of `run` on `device`, for the benchmark's frames."""
        return RunPredictor.from_run(run, self.benchmark.cache, self.benchmark.labelled_rows, device=device)

    def save_score(self, run: Run, device: str | None) -> None:
        """Score `run` on `device`, and store the result."""
        (score,) = self.benchmark.score(self.load_predictor(run, device))
        stored_frames = [(frame.row.id, frame.pixel_count, frame.metrics) for frame in score.frames]
        content = json.dumps([stored_frames, score.ids_without_ground_truth, score.unlisted_ids])
        write_atomically(self.get_score_path(run), content.encode())


def run_trial(
    trial: Trial,
    cache: str | os.PathLike[str],
    split: str,
    protocol: str,
    device: str | None,
    callback: Callback | None = None,
) -> None:
    """Train or resume the run of `trial`, and store its score. All arguments but `callback` are cheap to pickle.

    Args:
        trial: The run and its recipe.
        cache: The cache to train and score on.
        split: The split to score.
        protocol: The name of the evaluation protocol.
        device: The device name, or None to select one.
        callback: Called with each value that the training logs.
    """
    if not trial.is_trained:
        train(cache, trial.run.directory, trial.recipe, cues=trial.cues, device=device, callback=callback)
    TrialScorer(Benchmark.from_cache(Cache.open(cache), split, protocol)).save_score(trial.run, device)
