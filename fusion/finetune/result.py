"""The result of `finetune`."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class RecordingScores:
    """The scores on the test frames of one recording.

    Attributes:
        recording: The recording's path.
        cache: Its cache's location.
        labels: The source of its training depth: "sensor", "stereo" or "sfm".
        coverage: The evaluation protocol and the number of test frames.
        before: The starting model's metrics.
        scaled: The starting model's metrics after one scale factor, which is fitted on training frames.
        after: The metrics of the model that was trained without the test frames.
        metric: Whether the recording's depth is in metres.
        report: The path of that model's HTML report.
        depth_scale: Stored depth units per metre, or None if no depth files of a variable unit were read.
        depth_scale_origin: The option, file or layout that determined `depth_scale`.
    """

    recording: str
    cache: str
    labels: str
    coverage: str
    before: dict[str, float]
    scaled: dict[str, float]
    after: dict[str, float]
    metric: bool
    report: str
    depth_scale: float | None
    depth_scale_origin: str | None


@dataclass
class FineTuned:
    """The result of `finetune`. Metrics are means over the recordings, and other such fields are the first's.

    Attributes:
        run: The directory of the final run.
        cache: The cache's location.
        coverage: The evaluation protocol and the number of test frames.
        before: The starting model's metrics on those frames.
        after: The metrics of `scored_run` on those frames.
        helped: Whether the validation score improved. If False, the run contains the starting weights.
        metric: Whether any recording's depth is in metres.
        report: The path of the HTML report of `scored_run`.
        commands: The equivalent command of each stage.
        depth_scale: Stored depth units per metre, or None if the dataset's format fixes the unit.
        depth_scale_origin: The option, file or layout that determined `depth_scale`.
        scaled: The starting model's metrics after one scale factor, which is fitted on training frames.
        scored_run: The run that was trained without the held-out frames. `run` continues its training on all frames,
            or is the same run if there is no refit.
        adapted: Whether the run's backbone was adapted.
        inherits_scale: Whether the run keeps the starting model's median scale, since no label has a metric scale.
        recordings: For each recording, its `recording`, `cache`, `labels`, `coverage`, `before`, `scaled`, `after`,
            `metric`, `report`, `depth_scale` and `depth_scale_origin`.
    """

    run: str
    cache: str
    coverage: str
    before: dict[str, float]
    after: dict[str, float]
    helped: bool
    metric: bool
    report: str
    commands: list[str]
    depth_scale: float | None = None
    depth_scale_origin: str | None = None
    scaled: dict[str, float] = field(default_factory=dict)
    scored_run: str = ""
    adapted: bool = False
    inherits_scale: bool = False
    recordings: list[RecordingScores] = field(default_factory=list)


def average_metrics(metric_sets: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each metric that all of `metric_sets` have."""
    shared_keys = [key for key in metric_sets[0] if all(key in metrics for metrics in metric_sets)]
    return {key: statistics.fmean(metrics[key] for metrics in metric_sets) for key in shared_keys}
