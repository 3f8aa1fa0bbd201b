import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import thirdeye
from thirdeye.common.errors import ConfigurationError, DataError, OutputError, RunError
from thirdeye.fusion.runs.run import Run
from thirdeye.fusion.studies.compare import compare
from thirdeye.fusion.studies.run_differences import describe_run_differences

TEST_FRAME_NAMES = [f"{number}" for number in range(35, 40)]


def save_predictions(directory, transform):
    """Save `transform(ground_truth, index)` for each test frame under `directory`."""
    image_directory = Path(directory, "test/images")
    image_directory.mkdir(parents=True)
    for index, name in enumerate(TEST_FRAME_NAMES):
        ground_truth = np.asarray(Image.open(f"photos/test/depth/{name}.png")) / 1000
        np.save(image_directory / f"{name}.npy", transform(ground_truth, index))


def evaluate_frame_errors(cli, *arguments):
    cli("eval --out e", *arguments)
    return {row["id"]: float(row["abs_rel"]) for row in csv.DictReader(Path("e/scores.csv").read_text().splitlines())}


def test_known_errors_give_expected_statistics_in_every_format(cli, cache):
    errors = {"a": [0.1, 0.12, 0.09, 0.11, 0.13], "b": [0.2, 0.13, 0.5, 0.15, 0.3], "c": [0.05, 0.06, 0.04, 0.07, 0.05]}
    for name, values in errors.items():
        save_predictions(name, lambda ground_truth, index, values=values: ground_truth * (1 + values[index]))
    result = cli.json("compare a b c --cache", cache)
    rows = list(csv.DictReader(Path(result["table"]).read_text().splitlines()))
    assert [row["model"] for row in rows] == list(errors) and result["coverage"] == "folder-full, 5 of 5 frames"
    text = cli("compare a b c --cache", cache).stdout
    tables = text, *(Path(result[kind]).read_text() for kind in ("markdown", "latex", "report"))
    for row, (name, values) in zip(rows, errors.items(), strict=True):
        assert float(row["abs_rel"]) == pytest.approx(np.mean(values), rel=1e-4)
        assert min(values) < float(row["abs_rel_low"]) < np.mean(values) < float(row["abs_rel_high"]) < max(values)
        assert all(f"{np.mean(values):.4f}" in table for table in tables), name
    # Holm's correction doubles the smaller of two p-values.
    p_values = [stats.ttest_rel(errors[name], errors["a"]).pvalue for name in "bc"]
    assert [float(row["abs_rel_p"]) for row in rows[1:]] == pytest.approx([p_values[0], 2 * p_values[1]], rel=1e-3)
    assert "**0.0540**" in tables[1] and r"\textbf{0.0540}" in tables[2]
    assert re.findall(r"<h3>test/images/(\d+)", tables[3]) == ["37", "39", "35", "38", "36"]


def test_frame_leaked_into_one_run_is_excluded_for_all(cli, cache, photos, trained_run):
    other_dataset = shutil.copytree(photos, Path("other"), ignore=shutil.ignore_patterns("test"))
    for kind in "images", "depth":
        shutil.copy(photos / f"test/{kind}/36.png", other_dataset / f"train/{kind}")
    thirdeye.extract("folder", other_dataset, preset="classical", depth_scale=1000, focal=40)
    cli("train --cache store/other.zarr --run leaky --steps 2 --without edges")
    save_predictions("files", lambda ground_truth, index: ground_truth * (3 if index == 1 else 1.1))
    assert "different caches" in cli.fails("compare leaky", trained_run)

    result = compare([trained_run, "leaky", "files"], cache, device="cpu")
    frame_errors = evaluate_frame_errors(cli, "--cache", cache, "--run", trained_run)
    del frame_errors["test/images/36"]
    assert result.rows[0]["abs_rel"] == pytest.approx(np.mean(list(frame_errors.values())), rel=1e-5)
    assert result.rows[1]["abs_rel"] == pytest.approx(cli.json("eval --run leaky --cache", cache)["abs_rel"])
    assert result.rows[2]["abs_rel"] == pytest.approx(0.1, rel=1e-4)
    assert "4 of 5" in result.coverage and "test/images/36" in result.notes[0]
    data_difference, *other_differences = result.rows[1]["differences"].split("; ")
    assert data_difference.startswith("data: folder 32x48 (")
    assert other_differences == ["cue edges: classical → none", "steps: 60 → 2"]


def test_inverse_depth_aligns_every_model_in_disparity(cli, cache):
    save_predictions("metric", lambda ground_truth, _: 2 * ground_truth)
    save_predictions("relative", lambda ground_truth, _: 40 / ground_truth - 9)
    for command in "compare metric --inverse relative", "compare metric relative --inverse ./relative":
        result = cli.json(command, "--cache", cache)
        assert "in inverse depth" in result["protocol"]
        assert [row["abs_rel"] for row in result["rows"]] == pytest.approx([0, 0], abs=1e-5)


def test_rounding_error_is_not_significant(cache):
    save_predictions("a", lambda ground_truth, _: ground_truth**0.9)
    save_predictions("scaled", lambda ground_truth, _: 1.3 * ground_truth**0.9)
    row = compare(["a", "scaled"], cache).rows[1]
    assert (row["silog_change"], row["silog_p"]) == (0, 1) and row["abs_rel_p"] < 0.05


def test_run_differences_name_settings_and_distinguish_weights(trained_run):
    record = Run(trained_run).read_record()
    edges = record.cues["edges"].model_copy(update={"identity": {"weights": "other"}})
    changes = {
        "recipe": record.recipe.apply_changes({"model": {"gating": False}}),
        "cues": record.cues | {"edges": edges},
    }
    cue, setting = describe_run_differences(record, record.model_copy(update=changes))
    assert re.fullmatch(r"cue edges: classical \((\w+)\) → classical \((?!\1)\w+\)", cue)
    assert setting == "model.gating: true → false" and not describe_run_differences(record, record)


def test_model_names_are_escaped_in_every_format(cache):
    names = "=a_b&c", r"<i>|\input{x}%"
    for name in names:
        save_predictions(name, lambda ground_truth, _: ground_truth)
    result = compare(names, cache)
    assert "\n'=a_b&c," in Path(result.table).read_text() and "<i>" not in Path(result.report).read_text()
    assert r"| \<i\>\|\\input{x}% |" in Path(result.markdown).read_text()
    latex = Path(result.latex).read_text()
    assert r"{=a\_b\&c} &" in latex and r"\textbackslash{}input\{x\}\%" in latex and r"\input" not in latex


@pytest.mark.parametrize(
    ("models", "pattern"),
    [(["a"], "two or more"), (["a", "missing"], "not found: missing"), (["a", "./a"], "listed twice")],
)
def test_rejects_invalid_model_list(models, pattern):
    Path("a").mkdir()
    with pytest.raises(ConfigurationError, match=pattern):
        compare(models)
    assert not Path("runs").exists()


def test_cache_is_required_without_a_training_cache(cli):
    Path("a").mkdir()
    assert "--cache" in cli.fails("compare a shipped")
    assert not Path("runs").exists()


@pytest.mark.parametrize(("align", "pattern"), [(None, "runs shipped .* at 32x48"), ("median", "Cannot score shipped")])
def test_rejects_run_that_is_incompatible_with_the_cache(trained_run, align, pattern):
    with pytest.raises(RunError, match=pattern):
        compare(["shipped", trained_run], align=align)
    assert not Path("runs").exists()


def test_inverse_rejects_a_run(trained_run):
    Path("a").mkdir()
    with pytest.raises(ConfigurationError, match="is a run"):
        compare(["a"], inverse=[trained_run])
    assert not Path("runs").exists()


def test_missing_predictions_are_reported_before_any_output(cache):
    save_predictions("a", lambda ground_truth, _: ground_truth)
    Path("empty").mkdir()
    with pytest.raises(DataError, match="lacks the prediction for 5"):
        compare(["a", "empty"], cache)
    assert not Path("runs").exists()


def test_foreign_file_is_not_replaced(photos, trained_run):
    save_predictions("a", lambda ground_truth, _: ground_truth)
    Path("comparison.tex").write_text("user content")
    with pytest.raises(OutputError, match=r"comparison\.tex"):
        compare(["a", trained_run], out=".")
    assert Path("comparison.tex").read_text() == "user content"
    assert not Path("comparison.csv").exists() and not Path("runs").exists()


def test_every_study_validates_the_device(cli, cache, trained_run):
    commands = (
        f"ablate --cache {cache}",
        f"probe --run {trained_run}",
        "compare a b",
        "binocular train",
        "binocular study",
    )
    for command in commands:
        message = cli.fails(command, "--device abacus")
        assert "--device" in message and "'abacus'" in message
