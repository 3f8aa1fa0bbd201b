"""Terminal output of `probe` and `binocular`. Result types are imported for type checking only, to avoid torch."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from ..reports.columns import format_columns, format_records

if TYPE_CHECKING:
    from .binocular.findings import StudyResult
    from .binocular.study import VariantScores
    from .probe import ProbeResult

PROBE_COLUMNS = {
    "abs_rel": ("AbsRel", ".4f"),
    "delta1": ("δ1", ".4f"),
    "silog": ("SILog", ".2f"),
    "abs_rel_change": ("AbsRel change", "+.4f"),
    "abs_rel_p": ("p", ".2g"),
    "slot_entropy": ("slot entropy (bits)", ".3f"),
}
SLOT_COLUMNS = {
    "write_gate": ("write gate", ".3f"),
    "slot_change": ("slot change", ".2%"),
    "top_slot": ("top slot", "d"),
    "top_slot_ratio": ("top / mean", ".2f"),
}
RELIANCE_COLUMNS = {
    "intact": ("intact", ".4f"),
    "masked": ("edges masked", ".4f"),
    "p": ("p", ".2g"),
    "intact_fraction": ("fraction intact", ".1%"),
    "masked_fraction": ("fraction masked", ".1%"),
}


def format_probe_result(result: ProbeResult) -> Iterator[str]:
    """Yield the lines that `thirdeye probe` prints for `result`."""
    yield f"{result.run} on the {result.split} split: {result.coverage}\n{result.protocol}\n"
    yield from result.notes
    yield format_records("probe", result.probes, PROBE_COLUMNS)
    if any("slot_change" in values for values in result.probes.values()):
        yield "\n" + format_records("effect on the memory", result.probes, SLOT_COLUMNS)
    if result.reliance:
        records = {cue: asdict(reliance) for cue, reliance in result.reliance.items()}
        yield "\n" + format_records("reliance on", records, RELIANCE_COLUMNS)
    if blank := result.blank_frames:
        yield (
            f"\nBlank frames in {blank.sequences} {'moving' if blank.moving else 'still'} sequences: depth drifts by "
            f"{blank.during:.2%} during them, and by {blank.after:.2%} on the next frame "
            f"({blank.after_reset:.2%} if the memory is reset instead)."
        )
    if repeated := result.repeated_frame:
        rows = (
            [pass_number, f"{drift:.2%}", " ".join(f"{eta:.3f}" for eta in gates)]
            for pass_number, (drift, gates) in enumerate(zip(repeated.drift, repeated.eta, strict=True), 1)
        )
        yield "\n" + format_columns(["pass over one frame", "depth drift", "write gate of each block"], rows)
    if carried := result.carried_memory:
        header = [f"{carried.frames} consecutive frames", "memory reset", "memory carried", "p"]
        carried_rows = [
            ["AbsRel", f"{carried.abs_rel_reset:.4f}", f"{carried.abs_rel_carried:.4f}", f"{carried.abs_rel_p:.2g}"],
            ["flicker", f"{carried.flicker_reset:.4f}", f"{carried.flicker_carried:.4f}", f"{carried.flicker_p:.2g}"],
        ]
        yield "\n" + format_columns(header, carried_rows)
    if result.next_abs_rel is not None:
        yield f"\nAfter training on the next cache, its validation AbsRel is {result.next_abs_rel:.4f}."
    if switch := result.domain_switch:
        yield (
            f"\nThe mean write gate is {switch.eta_other_domain:.3f} on the next cache's frames, and "
            f"{switch.eta_same_domain:.3f} on this cache's. After them, depth drifts by "
            f"{', '.join(f'{drift:.2%}' for drift in switch.drift)} on successive frames."
        )
    if (repeated or carried or switch) and not result.trained_on_clips:
        yield "This run trained on no clips, so it was not trained to carry its memory across frames."
    yield from (f"Not probed: {reason}." for reason in result.not_probed)
    yield f"\nWrote {result.file}"


def _build_binocular_columns() -> dict[str, tuple[str, str]]:
    from .binocular.metrics import METRIC_NAMES  # imported lazily: --help imports this module

    return {key: (label, ".4f") for key, label in METRIC_NAMES.items()}


def format_variant_scores(result: VariantScores) -> Iterator[str]:
    """Yield the lines that `thirdeye binocular eval` prints for `result`."""
    yield f"{result.variant} on {result.pairs} {result.split} pairs\n"
    yield format_records("viewing", result.viewings, _build_binocular_columns())


def format_binocular_study(result: StudyResult) -> Iterator[str]:
    """Yield the lines that `thirdeye binocular study` prints for `result`."""
    metric_columns = _build_binocular_columns()
    yield format_records("condition", result.conditions, metric_columns) + "\n"
    rows = {
        f"{metric_columns[str(row['measure'])][0]}: {row['better']} > {row['worse']}": row for row in result.orderings
    }
    columns = {"t": ("t", ".2f"), "p": ("p", ".2g"), "cohens_d": ("Cohen's d", ".2f"), "verdict": ("verdict", "")}
    yield format_records("ordering in the paper (better > worse)", rows, columns)
    yield f"\nReport: {result.report}"
