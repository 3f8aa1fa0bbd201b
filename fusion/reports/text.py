"""Formats command results for a terminal. Result types are imported only for type checking, to avoid loading torch."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from ...common.errors import format_count, format_frame_ids, format_truncated_list
from .columns import format_columns, format_records

if TYPE_CHECKING:
    from ...pipeline.cache.maintenance import CacheSummary, VerificationResult
    from ...pipeline.extraction.summary import Extracted, ExtractionCounts
    from ...pipeline.fitting.score import CueScores
    from ...specialists.registry import CatalogEntry
    from ..adaptation.adapt import Adapted
    from ..evaluation.scores import Evaluation, Score
    from ..training.train import Trained


def format_megabytes(byte_count: int | None) -> str:
    """Format `byte_count` as megabytes, or as a dash if it is None."""
    return "-" if byte_count is None else f"{byte_count / 1e6:,.1f} MB"


def _format_splits(splits: dict[str, int]) -> str:
    return ", ".join(f"{splits.get(split, 0):,} {split}" for split in ("train", "val", "test"))


def _format_frame_counts(counts: ExtractionCounts, labels: str) -> Iterator[str]:
    paired = "paired with depth" if labels == "sensor" else "usable"
    yield (
        f"Frames: {counts.listed:,} listed, {counts.paired:,} {paired}, {counts.subsampled:,} removed by "
        f"subsampling, {sum(counts.excluded.values()):,} excluded, {counts.selected:,} selected."
    )
    yield from (f"  {frame_count:,} excluded: {reason}" for reason, frame_count in counts.excluded.items())
    if counts.retained:
        yield f"  {counts.retained:,} more kept from the cache: no longer on disk"


def format_extraction_result(result: Extracted) -> Iterator[str]:
    """Yield the lines that describe `result`, for an extraction or a dry run."""
    yield from _format_frame_counts(result.counts, result.labels)
    verb = "would hold" if result.dry_run else "holds"
    yield f"{result.cache} {verb} {format_count(result.frames)}: {_format_splits(result.splits)}."
    if unit := result.depth_unit:
        yield f"Depth unit: {unit.units_per_metre:g} per metre ({unit.origin})."
    if result.dry_run:
        if result.dropped:
            yield f"It would drop {format_frame_ids(result.dropped)}."
        yield str(result.estimate) if result.estimate.frames else "There is nothing to do."
        return
    if ranges := [f"{split} {low:.4g} to {high:.4g}" for split, (low, high) in result.depth_ranges.items()]:
        yield f"Depth, in {'metres' if result.metric else 'an unknown unit'}: {', '.join(ranges)}."
    if result.labelled_fraction is not None:
        yield f"Labels: {result.labels}, on {result.labelled_fraction:.0%} of the pixels."
    if computed := [f"{cue} {frame_count:,}" for cue, frame_count in result.computed.items() if frame_count]:
        yield f"Computed {', '.join(computed)}."
    else:
        yield "Every cue was up to date; computed nothing." if result.fingerprints else "It has no current cues."


def serialize_extraction_result(result: Extracted) -> dict[str, object]:
    """Return `result` as a JSON object, with named fields for its depth unit."""
    return asdict(result) | {"depth_unit": result.depth_unit and result.depth_unit._asdict()}


def format_training_result(result: Trained) -> Iterator[str]:
    """Yield the lines that describe the training `result`."""
    yield f"{result.run}: {result.parameters:,} parameters, {result.steps:,} steps on {result.frames:,} frames."
    if result.val_abs_rel is None:
        yield "Saved the weights of the last step."
    else:
        yield f"Saved the weights of step {result.best_step:,} (validation AbsRel {result.val_abs_rel:.4f})."


def format_adaptation_result(result: Adapted) -> Iterator[str]:
    """Yield the lines that describe the adaptation `result`."""
    yield f"{result.run}: {result.parameters:,} adapter parameters, {result.steps:,} steps on {result.frames:,} frames."
    if result.val_abs_rel is None:
        yield "Saved the weights of the last step."
    elif not result.best_step:
        yield f"No step improved on validation AbsRel {result.val_abs_rel:.4f}, so it keeps the starting weights."
    else:
        change = f"{result.initial_val_abs_rel:.4f} to {result.val_abs_rel:.4f}"
        yield f"Saved the weights of step {result.best_step:,} (validation AbsRel from {change})."
    if result.commands:
        yield "`predict` and `export` need only the run. Before `eval` or `train`, cache the adapted cues:"
        yield from (f"  {command}" for command in result.commands)


def format_evaluation(result: Evaluation) -> Iterator[str]:
    """Yield the notes and one table for each protocol of `result`."""
    from ..evaluation.metrics import METRIC_LABELS

    noise = f", with noise for {', '.join(result.noise)}" if result.noise else ""
    yield from (f"{result.subject} on the {result.split} split of {result.cache}{noise}", *result.notes)
    for score in result.scores:
        yield f"\n{score.coverage}\n{score.protocol.describe()}"
        rows = {
            "": score.means,
            "95% CI low": {key: low for key, (low, _) in score.intervals.items()},
            "95% CI high": {key: high for key, (_, high) in score.intervals.items()},
            **score.reference_means,
        }
        columns = {key: (METRIC_LABELS[key], ".4f") for key in score.means}
        yield format_records("", {label: row for label, row in rows.items() if row}, columns)
    if result.cost:
        costs = (
            [name, f"{parameters:,}", f"{flops / 1e9:.3g}", format_megabytes(peak_bytes), f"{seconds * 1e3:.1f} ms"]
            for name, (parameters, flops, peak_bytes, seconds) in result.cost.items()
        )
        yield "\n" + format_columns(["cost per frame", "parameters", "GFLOPs", "peak memory", "latency"], costs)
    yield f"\nReport: {result.out / 'report.html'}"
    if result.predictions:
        yield f"Predictions: {result.predictions}"


def serialize_evaluation(result: Evaluation) -> dict[str, object]:
    """Return `result` with its first protocol's scores at the top level, and every protocol's under "protocols"."""

    def serialize_score(score: Score) -> dict[str, object]:
        reference_means = {
            "baseline": score.baseline,
            "prior": score.prior,
            "aligned": score.aligned,
            "sparse_depth": score.sparse_depth,
        }
        return {
            "protocol": score.protocol.name,
            "frames": len(score.frames),
            "split_frames": score.split_frames,
            "frames_without_truth": len(score.ids_without_ground_truth),
            "frames_not_listed": len(score.unlisted_ids),
            "alignment": score.protocol.alignment,
            **score.means,
            "intervals": score.intervals,
            **{key: means for key, means in reference_means.items() if means},
        }

    shared_keys = "subject", "cache", "split", "fingerprints", "noise", "mirror", "notes", "swaps"
    shared = {key: getattr(result, key) for key in shared_keys}
    shared["predictions"] = result.predictions and str(result.predictions)
    if result.cost:
        shared["cost"] = {name: cost._asdict() for name, cost in result.cost.items()}
    scores = list(map(serialize_score, result.scores))
    return scores[0] | shared | {"protocols": scores, "report": str(result.out / "report.html")}


def format_cache_summary(result: CacheSummary) -> Iterator[str]:
    """Yield the frame counts and the table of layers in `result`."""
    status_counts = "".join(f"; {frame_count:,} {status}" for status, frame_count in result.status.items())
    storage_format = f"{'compact, ' if result.compact else ''}format {result.format}"
    yield f"{result.cache}: {result.dataset} at {result.size[0]}x{result.size[1]}, {storage_format}"
    yield f"{result.frames:,} frames: {_format_splits(result.splits)}{status_counts}\n"
    rows = []
    for layer in result.layers + result.cues:
        name = f"{layer['name']} (mirrored)" if layer.get("view") == "mirror" else layer["name"]
        name += "" if layer.get("current", True) else " (not current)"
        coverage = f"{layer['frames']:,} of {layer['expected']:,}", format_megabytes(layer["bytes"])
        rows.append(
            [name, layer.get("specialist", ""), layer.get("fingerprint", ""), *coverage, layer.get("variance", "")]
        )
    yield format_columns(["layer", "specialist", "fingerprint", "frames", "size", "variance"], rows)


def format_verification_errors(result: VerificationResult) -> Iterator[str]:
    """Yield one line for each layer that `result` found damaged or incomplete."""
    for problem, ids_by_layer in ("damaged", result.damaged), ("absent or stale", result.lacking):
        for layer, frame_ids in ids_by_layer.items():
            yield f"  {layer} is {problem} for: {format_truncated_list(frame_ids, 64)}"


def format_specialist_catalogue(entries: list[CatalogEntry]) -> Iterator[str]:
    """Yield the table of the specialists in `entries`."""
    rows = (
        [f"{entry['cue']}={entry['name']}", f"{entry['parameters'] / 1e6:.1f} M", entry["licence"], entry["weights"]]
        for entry in entries
    )
    yield format_columns(["specialist", "size", "licence", "weights"], rows)


def format_cue_scores(result: CueScores, cache: str) -> Iterator[str]:
    """Yield the table of the cue scores in `result`, which were measured on `cache`."""
    yield f"{result.frames:,} {result.split} frames of {cache}. Lower AUSE is better.\n"
    rows = []
    for cue, cue_score in result.cues.items():
        scores = ", ".join(f"{name} {value:.3f}" for name, value in cue_score.scores.items())
        rows.append(
            [
                f"{cue}={cue_score.specialist}",
                scores,
                f"{cue_score.ause:.3f}",
                f"{cue_score.ause_constant:.3f}",
                f"{cue_score.labelled:.0%}",
            ]
        )
    yield format_columns(["cue", "score", "AUSE", "AUSE, constant variance", "cells labelled"], rows)
