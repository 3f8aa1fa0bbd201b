"""The table of a comparison, formatted for a terminal, Markdown and LaTeX. The HTML page shows the same cells."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .columns import format_columns

TERMINAL_WIDTH = 110
OUTPUT_SUFFIXES = (".csv", ".md", ".tex", ".html")
_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "δ": r"$\delta$",
    "\N{EN DASH}": r"\textendash{}",
    "→": r"$\rightarrow$",
}


@dataclass
class Comparison:
    """The result of `thirdeye.compare`.

    Attributes:
        cache: The path or URL of the cache.
        split: The scored split.
        coverage: The protocol's name and the frame counts, such as "nyu-eigen, 654 of 654 frames".
        protocol: A description of the protocol: its ground truth, crop, depth cap and alignment.
        notes: Caveats that affect the interpretation of the scores.
        metrics: The keys of the metrics that the formatted tables show. `rows` holds all metrics.
        rows: One dictionary per model, as in the CSV file. "model" is its name. For each metric key M, "M" is the
            mean, and "M_low" and "M_high" bound its 95% interval if there are two or more frames. A row of
            several runs adds their number, "seeds", and their standard deviation, "M_seed_deviation". Rows after the
            first add "against" (the reference model), "M_change", "M_t" and the Holm-adjusted "M_p". Runs after the
            first add "differs_from" and "differences", which list the settings that differ from that run's.
        table: The path of the CSV file.
        markdown: The path of the Markdown table.
        latex: The path of the LaTeX table.
        report: The path of the HTML page.
    """

    cache: str
    split: str
    coverage: str
    protocol: str
    notes: list[str]
    metrics: list[str]
    rows: list[dict[str, Any]]
    table: str
    markdown: str
    latex: str
    report: str


@dataclass
class Ablation(Comparison):
    """The result of `thirdeye.ablate`: a `Comparison` with one row per arm, whose name is under "arm".

    Attributes:
        seeds: The number of training runs per arm.
        plot: The path of the PNG bar chart.
    """

    seeds: int
    plot: str


def list_comparison_outputs(path_stem: Path) -> list[Path]:
    """Return the CSV, Markdown, LaTeX and HTML paths of a comparison, which differ from `path_stem` in their suffix."""
    return [path_stem.with_suffix(suffix) for suffix in OUTPUT_SUFFIXES]


class Cell(NamedTuple):
    """A formatted `value`, and whether it `is_best` in its column."""

    value: str
    is_best: bool = False


class TableRow(NamedTuple):
    """A `label` and its `cells`. A row that `is_detail` gives further statistics of the model above it."""

    label: str
    cells: list[Cell]
    is_detail: bool = False


class Table(NamedTuple):
    """A format-independent table: `caption`, `header`, `rows` and the `notes` below them."""

    caption: str
    header: list[str]
    rows: list[TableRow]
    notes: list[str]


def _count_decimals(value: float) -> int:
    if value < 1:
        return 4
    return 3 if value < 10 else 2


def _build_model_rows(name: str, row: dict[str, Any], best_values: dict[str, float]) -> Iterator[TableRow]:
    """Yield the means in `row`, then one row per statistic, for the metrics in `best_values`."""
    means, details = [], defaultdict[str, list[Cell]](list)
    for key, best_value in best_values.items():
        decimals = _count_decimals(best_value)
        means.append(Cell(f"{row[key]:.{decimals}f}", is_best=row[key] == best_value))
        if "seeds" in row:
            details[f"SD of {row['seeds']} seeds"].append(Cell(f"{row[f'{key}_seed_deviation']:.{decimals}f}"))
        if f"{key}_low" in row:
            bounds = (f"{row[f'{key}_{bound}']:.{decimals - 1}f}" for bound in ("low", "high"))
            details["95% interval"].append(Cell("\N{EN DASH}".join(bounds)))
        if "against" in row:
            details["change"].append(Cell(f"{row[f'{key}_change']:+.{decimals}f}"))
            details["p"].append(Cell("<0.001" if row[f"{key}_p"] < 0.001 else f"{row[f'{key}_p']:.3f}"))
    yield TableRow(name, means)
    for label, cells in details.items():
        yield TableRow(f"against {row['against']}" if label == "change" else label, cells, is_detail=True)


def build_table(result: Comparison) -> Table:
    """Return the formatted cells and notes of `result`."""
    from ..evaluation.metrics import HIGHER_IS_BETTER, METRIC_LABELS  # imported lazily: --help must not load NumPy

    name_column, rows = next(iter(result.rows[0])), result.rows
    best_values = {key: (max if key in HIGHER_IS_BETTER else min)(row[key] for row in rows) for key in result.metrics}
    difference_notes = [
        f"{row[name_column]} against {row['differs_from']}: {row['differences'] or 'the same recipe, cues and data'}."
        for row in rows
        if "differs_from" in row
    ]
    method_note = "95% bootstrap intervals over frames. p: paired t-test over frames, with Holm's correction."
    return Table(
        caption=f"{result.split} split: {result.coverage}; {result.protocol}.",
        header=[name_column, *(METRIC_LABELS[key] for key in best_values)],
        rows=[table_row for row in rows for table_row in _build_model_rows(row[name_column], row, best_values)],
        notes=[method_note, *result.notes, *difference_notes],
    )


def format_comparison(result: Comparison) -> Iterator[str]:
    """Yield the lines that `thirdeye compare` prints for `result`."""
    table = build_table(result)
    text_rows = (
        [f"  {label}" if is_detail else label, *(cell.value for cell in cells)]
        for label, cells, is_detail in table.rows
    )
    columns = format_columns(table.header, text_rows)
    wrapper = textwrap.TextWrapper(
        TERMINAL_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    yield from (wrapper.fill(table.caption), "", columns, "")
    yield from map(wrapper.fill, table.notes)
    yield f"\nTables: {result.table}, .md and .tex\nReport: {result.report}"


def format_ablation(result: Ablation) -> Iterator[str]:
    """Yield the lines that `thirdeye ablate` prints for `result`."""
    yield from format_comparison(result)
    yield f"Plot: {result.plot}"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))


def _format_markdown_cell(cell: Cell) -> str:
    value = _escape_markdown(cell.value)
    return f"**{value}**" if cell.is_best else value


def format_markdown_table(result: Comparison) -> str:
    """Return `result` as a Markdown table with its caption and notes."""
    table = build_table(result)
    rows = [table.header, ["---"] * len(table.header)]
    for row in table.rows:
        label = _escape_markdown(row.label)
        rows.append([f"*{label}*" if row.is_detail else label, *map(_format_markdown_cell, row.cells)])
    lines = [
        _escape_markdown(table.caption),
        "",
        *(f"| {' | '.join(cells)} |" for cells in rows),
        "",
        *(f"- {_escape_markdown(note)}" for note in table.notes),
    ]
    return "\n".join(lines) + "\n"


def _escape_latex(text: str) -> str:
    escaped = " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))
    return re.sub("-(?=-)", "-{}", escaped)  # consecutive hyphens would form a dash ligature


def _format_latex_cell(cell: Cell, is_detail: bool) -> str:
    value = _escape_latex(cell.value).replace("-", "$-$")
    if is_detail:
        return rf"{{\tiny {value}}}"
    return rf"\textbf{{{value}}}" if cell.is_best else value


def format_latex_table(result: Comparison) -> str:
    """Return `result` as a LaTeX `table` environment that requires no package."""
    table, rows = build_table(result), []
    for row in table.rows:
        # Without the braces, the preceding \\ would parse a leading [ or * as its argument.
        label = f"{{{_escape_latex(row.label)}}}"
        cells = [_format_latex_cell(cell, row.is_detail) for cell in row.cells]
        rows.append([rf"\quad{{\tiny\emph{label}}}" if row.is_detail else label, *cells])
    lines = [
        r"\begin{table}",
        rf"\caption{{{_escape_latex(table.caption)}}}",
        r"\smallskip\centering\scriptsize\setlength{\tabcolsep}{3pt}",
        rf"\begin{{tabular}}{{{'l' * len(table.header)}}}\hline",
        " & ".join(map(_escape_latex, table.header)) + r" \\ \hline",
        *(" & ".join(cells) + r" \\" for cells in rows),
        r"\hline\end{tabular}\par\smallskip\raggedright",
        *(rf"{_escape_latex(note)}\par" for note in table.notes),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
