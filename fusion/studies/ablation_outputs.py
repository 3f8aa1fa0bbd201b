"""The tables, page and plot of an ablation. They are rendered again only if a score or a file has changed."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from ...common.atomic_io import hash_file, require_replaceable, write_atomically, write_output
from ...common.errors import OutputError
from ...common.hashing import compute_digest
from ..reports.tables import Ablation, list_comparison_outputs
from ..runs.run import Run
from .trials import TrialScorer

OUTPUT_STEM = "ablation"
RESULT_FILE = ".ablation-result.json"  # the last result, with a digest of its scores and output files


class ArmRuns(NamedTuple):
    """The finished `runs` of an arm, one per seed, and the name of the arm that is its `reference`."""

    runs: Sequence[Run]
    reference: str


def list_ablation_outputs(output_directory: Path) -> list[Path]:
    """Return the files that `write_ablation` writes to `output_directory`. The plot is last."""
    return [*list_comparison_outputs(output_directory / OUTPUT_STEM), output_directory / f"{OUTPUT_STEM}.png"]


def write_ablation(output_directory: Path, arms: Mapping[str, ArmRuns], scorer: TrialScorer, device: str) -> Ablation:
    """Compare the arms, and write the outputs unless they are current.

    Args:
        output_directory: The directory of the outputs.
        arms: The scored runs of each arm, by name. The first arm is not tested.
        scorer: The source of the stored scores.
        device: The device that predicts the page's example frames.

    Raises:
        OutputError: If a score is missing, or an output would replace an edited or foreign file.
    """
    result_path = output_directory / RESULT_FILE
    with suppress(OSError, ValueError, TypeError):  # the result or an output is missing or corrupt
        digest, fields = json.loads(result_path.read_bytes())
        if digest == _compute_state_digest(output_directory, arms, scorer):
            return Ablation(**fields)
    result = _render_outputs(output_directory, arms, scorer, device)
    content = json.dumps([_compute_state_digest(output_directory, arms, scorer), asdict(result)])
    write_atomically(result_path, content.encode())
    return result


def _compute_state_digest(output_directory: Path, arms: Mapping[str, ArmRuns], scorer: TrialScorer) -> str:
    """A score's file name identifies its run's record, the benchmark and the version of ThirdEye."""
    score_paths = [scorer.get_score_path(run) for arm in arms.values() for run in arm.runs]
    return compute_digest(
        str(scorer.benchmark.cache.store),
        [(name, arm.reference) for name, arm in arms.items()],
        [(str(path), hash_file(path)) for path in (*score_paths, *list_ablation_outputs(output_directory))],
    )


def _render_outputs(output_directory: Path, arms: Mapping[str, ArmRuns], scorer: TrialScorer, device: str) -> Ablation:
    # Imported lazily: a finished ablation needs neither matplotlib nor scipy.stats.
    from .ablation_plot import plot_ablation
    from .comparison import ComparisonEntry, write_comparison

    entries = {}
    for name, (runs, reference) in arms.items():
        scores = []
        for run in runs:
            if not (score := scorer.load_score(run)):
                raise OutputError(f"{scorer.get_score_path(run)} is missing or damaged. Run the same command again.")
            scores.append(score)
        entries[name] = ComparisonEntry(
            scores, scorer.load_predictor(runs[0], device), runs[0].read_record(), reference
        )
    *_, plot_path = list_ablation_outputs(output_directory)
    require_replaceable([plot_path])  # it may have been edited during training
    comparison = write_comparison(output_directory / OUTPUT_STEM, "arm", entries, scorer.benchmark)
    result = Ablation(**vars(comparison), seeds=len(runs), plot=str(plot_path))
    write_output(plot_path, plot_ablation(result.rows, result.coverage))
    return result
