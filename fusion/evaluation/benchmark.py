"""The frames and protocols of an evaluation, shared by `eval`, `compare`, `probe` and `ablate`."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...common.errors import CacheError, RunError
from ...common.progress import create_progress_bar
from ...pipeline.cache import Cache, FrameRecord
from ..runs.input_geometry import has_similar_scale, select_input_geometry
from ..runs.leakage import get_held_out_run, select_unseen_frames
from ..runs.run import Run, RunRecord
from .predictors import Predictor
from .protocols import EvaluationProtocol, select_protocols
from .scores import Score


@dataclass(frozen=True)
class Benchmark:
    """A set of cached frames, and the protocols under which a predictor is scored on them.

    Attributes:
        cache: The cache that holds the frames.
        split: The split that `rows` belong to.
        rows: The frames, including those without ground truth.
        protocols: The evaluation protocols.
        notes: Caveats that affect the interpretation of the scores.
    """

    cache: Cache
    split: str
    rows: list[FrameRecord]
    protocols: list[EvaluationProtocol]
    notes: list[str]

    @classmethod
    def from_cache(
        cls, cache: Cache, split: str, protocol: str | None = None, align: str | None = None, run: Run | None = None
    ) -> Self:
        """Select the frames and protocols of a split.

        Args:
            cache: The cache that holds the frames.
            split: "train", "val" or "test".
            protocol: The protocol's name. Defaults to every protocol whose ground truth the frames have.
            align: A key of `ALIGNMENTS`. Defaults to "median" if `run` has no metric scale, else to each protocol's.
            run: The run to be scored. Frames that leaked into its training are excluded.

        Raises:
            ConfigurationError: If `protocol` or `align` is invalid for the dataset.
            CacheError: If `split` has no frames or no ground truth.
            RunError: If the cache's image size would invalidate the metric scale of `run`.
        """
        if not (rows := cache.list_frames(split)):
            if run and (held_out_run := get_held_out_run(run)).exists():
                raise CacheError(
                    f"{cache.store} has no {split} frames. Score `run={str(held_out_run.directory)!r}`, which "
                    "`thirdeye finetune` trained without the held-out frames."
                )
            alternatives = [f"`split={name!r}`" for name in sorted({row.split for row in cache.list_frames()})]
            raise CacheError(
                f"{cache.store} has no {split} frames. Add some to the dataset and extract again, or use "
                f"{' or '.join(alternatives)}."
            )
        rows, notes = select_unseen_frames(run, cache, rows) if run else (rows, [])
        if run and not run.read_record().metric_sources:
            notes.append(f"{run.directory} trained on no metric depth, so its scale is arbitrary.")
            align = align or "median"
        benchmark = cls(cache, split, rows, select_protocols(cache, rows, split, protocol, align), notes)
        if run:
            benchmark._check_input_size(run)
        return benchmark

    def _check_input_size(self, run: Run) -> None:
        """Raise, or add a note if scores are aligned, unless `predict` would use the cache's size for `run`."""
        record, manifest = run.read_record(), self.cache.manifest
        if any(
            source.size == manifest.size and source.dataset.name == manifest.dataset.name for source in record.sources
        ):
            return
        ((most_common_shape, _),) = Counter(row.box[2:] for row in self.labelled_rows).most_common(1)
        predict_size = select_input_geometry(record.cameras, most_common_shape, None).size
        if has_similar_scale(predict_size, manifest.size):
            return
        size_text, cached_size_text = ("{}x{}".format(*size) for size in (predict_size, manifest.size))
        cause = (
            f"`thirdeye predict` runs {run.name} on these images at {size_text}, but {self.cache.store} stores them at "
            f"{cached_size_text}"
        )
        hint = f"Create another cache with `thirdeye extract --size {size_text}`"
        if self.protocols[0].alignment == "none":
            raise RunError(f"{cause}, which changes the metric scale. {hint}, or score relative depth with `align`.")
        self.notes.append(f"{cause}. {hint} to score at that size.")

    def with_first_protocol(self) -> Self:
        """Return a copy with only the first protocol."""
        return replace(self, protocols=self.protocols[:1])

    def with_disparity_alignment(self) -> Self:
        """Return a copy whose protocols align predictions in inverse depth."""
        return replace(self, protocols=[replace(protocol, alignment="disparity") for protocol in self.protocols])

    @property
    def labelled_rows(self) -> list[FrameRecord]:
        """The frames that have ground truth under any of the protocols."""
        return [row for row in self.rows if any(protocol.can_score(row) for protocol in self.protocols)]

    def score(
        self, predictor: Predictor, on_prediction: Callable[[FrameRecord, np.ndarray], None] | None = None
    ) -> list[Score]:
        """Return the score of `predictor` under each protocol that has valid ground truth.

        `on_prediction` is called with each frame and its prediction, before alignment and clamping.

        Raises:
            CacheError: If no protocol has valid ground truth.
        """
        scores = [self.create_empty_score(protocol) for protocol in self.protocols]
        layer_names, rows = {protocol.ground_truth for protocol in self.protocols}, self.labelled_rows
        self.cache.require_frames([self.cache.truths[name] for name in layer_names], rows)
        with create_progress_bar("score", len(rows)) as progress_bar:
            for row, predicted in zip(rows, predictor(rows), strict=True):
                if on_prediction:
                    on_prediction(row, predicted)
                targets = {name: self.cache.read_ground_truth(name, row)[0] for name in layer_names & row.truths.keys()}
                for score in scores:
                    if score.protocol.can_score(row):
                        score.add_frame(row, predicted, targets[score.protocol.ground_truth])
                progress_bar.update()
        if not (scores := [score for score in scores if score.frames]):
            raise CacheError(
                f"No {self.split} frame in {self.cache.store} has valid ground truth. Check the depth files and their "
                "unit."
            )
        return scores

    def create_empty_score(self, protocol: EvaluationProtocol) -> Score:
        """Return a score that lists only the frames that `protocol` cannot score."""
        score = Score(protocol, protocol.count_split_frames(self.cache.list_frames(self.split)))
        for row in self.rows:
            if protocol.matches_camera(row) and not protocol.can_score(row):
                excluded_ids = score.unlisted_ids if protocol.is_unlisted(row) else score.ids_without_ground_truth
                excluded_ids.append(row.id)
        return score

    def describe_transfer(self, record: RunRecord, fingerprints: Mapping[str, str]) -> list[str]:
        """Return notes on cross-dataset transfer, or an empty list if the run trained on the cache's dataset.

        Args:
            record: The record of the scored run.
            fingerprints: The fingerprint of each input cue. Specialists fitted on the cache's dataset are named.
        """
        manifest = self.cache.manifest
        target_dataset = manifest.dataset.name
        training_datasets = sorted({source.dataset.name for source in record.sources})
        if target_dataset in training_datasets or target_dataset.removesuffix("-benchmark") in training_datasets:
            return []
        notes = [f"This is transfer from {' and '.join(training_datasets)} to {target_dataset}."]
        fitted_specialists = [
            f"{version.cue.name}={version.specialist}"
            for version in (manifest.versions[fingerprint] for fingerprint in fingerprints.values())
            if any(source.dataset == target_dataset for source in version.fitted_on)
        ]
        if fitted_specialists:
            verb = "was" if len(fitted_specialists) == 1 else "were"
            notes.append(f"It is not zero-shot: {', '.join(fitted_specialists)} {verb} fitted on {target_dataset}.")
        return notes
