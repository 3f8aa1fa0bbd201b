"""The statistics and output files of a model comparison, shared by `compare` and `ablate`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from ...common.atomic_io import require_replaceable, write_csv, write_output
from ..evaluation.benchmark import Benchmark
from ..evaluation.predictors import Predictor
from ..evaluation.scores import Score
from ..reports.comparison import render_comparison_page
from ..reports.tables import Comparison, format_latex_table, format_markdown_table, list_comparison_outputs
from ..runs.run import RunRecord
from .run_differences import describe_run_differences
from .statistics import PairedTestResult, apply_holm_correction, run_paired_t_test

type RowsByModel = dict[str, dict[str, Any]]


class ComparisonEntry(NamedTuple):
    """One model of a comparison.

    Attributes:
        scores: One score for each seed, all on the same frames.
        predictor: The first seed's predictor.
        record: The first seed's run record, or None for a directory of predictions.
        reference: The name of the entry that this one is tested against. The first entry names itself.
    """

    scores: Sequence[Score]
    predictor: Predictor
    record: RunRecord | None
    reference: str

    def average_over_seeds(self) -> Score:
        """Return a score whose per-frame metrics are the means over seeds."""
        frames = []
        for seed_frames in zip(*(score.frames for score in self.scores), strict=True):
            metrics = {key: fmean(frame.metrics[key] for frame in seed_frames) for key in seed_frames[0].metrics}
            frames.append(seed_frames[0]._replace(metrics=metrics))
        return replace(self.scores[0], frames=frames)


def _test_difference(values: list[float], reference_values: list[float]) -> PairedTestResult:
    """Run a paired t-test that ignores float32 rounding, which can be systematic, as in a scaled copy's SILog."""
    is_equal = np.allclose(values, reference_values, rtol=1e-5, atol=1e-6)
    return run_paired_t_test(np.array(reference_values if is_equal else values), np.array(reference_values))


def _add_metric_statistics(
    rows: RowsByModel, key: str, entries: dict[str, ComparisonEntry], scores: dict[str, Score]
) -> None:
    """Add the intervals, seed deviations and tests of the metric `key` to `rows`. Its tests form one Holm family."""
    for name, entry in entries.items():
        if interval := scores[name].intervals.get(key):
            rows[name][f"{key}_low"], rows[name][f"{key}_high"] = interval
        if len(entry.scores) > 1:
            rows[name][f"{key}_seed_deviation"] = stdev(score.means[key] for score in entry.scores)
    values = {name: score.get_metric_values(key) for name, score in scores.items()}
    _, *tested_names = entries
    tests = [_test_difference(values[name], values[entries[name].reference]) for name in tested_names]
    p_values = apply_holm_correction([test.p for test in tests])
    for name, test, p_value in zip(tested_names, tests, p_values, strict=True):
        rows[name] |= {"against": entries[name].reference, f"{key}_change": test.difference}
        rows[name] |= {f"{key}_t": test.t, f"{key}_p": p_value}


def _add_run_differences(rows: RowsByModel, entries: dict[str, ComparisonEntry]) -> None:
    """Add to `rows` how each run after the first differs from its reference run."""
    records = {name: entry.record for name, entry in entries.items() if entry.record}
    for name in list(records)[1:]:
        reference = entries[name].reference
        if reference not in records:  # a directory of predictions has no recipe, so the first run is used instead
            reference = next(iter(records))
        differences = describe_run_differences(records[reference], records[name])
        rows[name] |= {"differs_from": reference, "differences": "; ".join(differences)}


def write_comparison(
    path_stem: Path, name_column: str, entries: dict[str, ComparisonEntry], benchmark: Benchmark
) -> Comparison:
    """Test each entry against its reference, and write the table as CSV, Markdown, LaTeX and HTML.

    Args:
        path_stem: The path of the output files, without a suffix.
        name_column: The header of the first column, which holds the keys of `entries`.
        entries: The models, by name. The first is not tested.
        benchmark: The benchmark on which the entries were scored.

    Returns:
        The table, and the paths of its files.

    Raises:
        OutputError: If an output would replace an edited or foreign file.
    """
    scores = {name: entry.average_over_seeds() for name, entry in entries.items()}
    first_score = next(iter(scores.values()))
    rows: RowsByModel = {name: {name_column: name, **score.means} for name, score in scores.items()}
    for name, entry in entries.items():
        if len(entry.scores) > 1:
            rows[name]["seeds"] = len(entry.scores)
    for key in first_score.means:
        _add_metric_statistics(rows, key, entries, scores)
    _add_run_differences(rows, entries)
    paths = list_comparison_outputs(path_stem)
    csv_path, markdown_path, latex_path, html_path = paths
    result = Comparison(
        cache=str(benchmark.cache.store),
        split=benchmark.split,
        coverage=first_score.coverage,
        protocol=first_score.protocol.describe(),
        notes=benchmark.notes,
        metrics=[key for key in first_score.means if key in first_score.protocol.headline_metrics],
        rows=list(rows.values()),
        table=str(csv_path),
        markdown=str(markdown_path),
        latex=str(latex_path),
        report=str(html_path),
    )
    columns = list(dict.fromkeys(key for row in result.rows for key in row))
    require_replaceable(paths)  # a file may have been edited since the command started
    write_csv(csv_path, [columns, *([row.get(key, "") for key in columns] for row in result.rows)])
    write_output(markdown_path, format_markdown_table(result).encode())
    write_output(latex_path, format_latex_table(result).encode())
    models = {name: (entry.predictor, entry.scores[0]) for name, entry in entries.items()}
    write_output(html_path, render_comparison_page(result, benchmark.cache, models).encode())
    return result
