"""`thirdeye binocular eval` and `study`: evaluate the variants, and compare them with the paper's findings."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from ....common.atomic_io import write_output
from ....common.errors import RunError
from ....common.progress import log
from ....specialists.binocular.network import load_network
from .dataset import StereoDataset
from .findings import CONDITIONS, StudyResult, evaluate_orderings
from .metrics import compute_metrics
from .report import render_report
from .training import REPORT_FILENAME, SUMMARY_FILENAME, VARIANTS, Experiment


@dataclass
class VariantScores:
    """The result of `thirdeye binocular eval`.

    Attributes:
        variant: The evaluated variant.
        split: The evaluated split.
        pairs: The number of stereo pairs.
        viewings: Mean values by viewing condition, then by metric. Depth metrics are None without a depth branch.
    """

    variant: str
    split: str
    pairs: int
    viewings: dict[str, dict[str, float | None]]


def evaluate_variant(
    experiment: Experiment, variant: str, viewings: Sequence[str], split: str = "test"
) -> VariantScores:
    """Evaluate the best weights of one variant.

    Args:
        experiment: The experiment that trained the variant.
        variant: A key of `VARIANTS`.
        viewings: The viewing conditions to evaluate, which are keys of `VIEWINGS`.
        split: "train", "val" or "test".

    Returns:
        The mean metrics under each viewing condition.

    Raises:
        RunError: If `variant` has no weights in the experiment's directory.
    """
    weights_path = experiment.get_weights_path(variant)
    if not weights_path.exists():
        raise RunError(
            f"Weights not found: {weights_path}. Run `thirdeye binocular train --variant {variant}`, or pass the same "
            "`small` and `out` as in training."
        )
    if not experiment.is_finished(experiment.load_val_losses(variant)):
        log.warning(f"Training of the variant {variant!r} is incomplete. Evaluating its best checkpoint so far.")
    network = load_network(weights_path, experiment.device)
    dataset = StereoDataset(experiment.cache, split, experiment.device)
    means_by_viewing = {viewing: compute_metrics(network, dataset, viewing).compute_means() for viewing in viewings}
    return VariantScores(variant, split, len(dataset), means_by_viewing)


def run_study(experiment: Experiment) -> StudyResult:
    """Train all unfinished variants, evaluate every condition on the test split, and test the paper's findings.

    Args:
        experiment: The experiment. study.json and report.html are written to its directory.

    Returns:
        The content of study.json.
    """
    epoch_counts = {variant: len(experiment.train(variant)) for variant in VARIANTS}
    networks = {variant: load_network(experiment.get_weights_path(variant), experiment.device) for variant in VARIANTS}
    dataset = StereoDataset(experiment.cache, "test", experiment.device)
    metrics_by_condition = {
        name: compute_metrics(networks[condition.variant], dataset, condition.viewing)
        for name, condition in CONDITIONS.items()
    }
    report_path = experiment.directory / REPORT_FILENAME
    summary = StudyResult(
        settings=experiment.settings.model_dump(),
        parameters=sum(parameter.numel() for parameter in networks["standard"].parameters()),
        epochs=epoch_counts,
        pairs=len(dataset),
        conditions={
            name: {**metrics_by_condition[name].compute_means(), "paper": condition.paper_metrics}
            for name, condition in CONDITIONS.items()
        },
        orderings=evaluate_orderings(metrics_by_condition),
        report=str(report_path),
    )
    write_output(experiment.directory / SUMMARY_FILENAME, json.dumps(asdict(summary), indent=2).encode())
    write_output(report_path, render_report(summary, metrics_by_condition, networks, dataset).encode())
    return summary
