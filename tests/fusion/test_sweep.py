import json
from concurrent.futures import CancelledError
from pathlib import Path
from types import SimpleNamespace

import click
import numpy as np
import pytest
import torch
from distributed import LocalCluster

import thirdeye
from thirdeye.commands.settings import parse_setting_lists, parse_settings
from thirdeye.fusion.runs.recipe import Recipe
from thirdeye.fusion.runs.run import Run
from thirdeye.fusion.studies import ablation_outputs, trial_cluster, trials
from thirdeye.fusion.studies.ablate import ablate
from thirdeye.fusion.studies.seed_groups import group_by_seed, name_groups
from thirdeye.fusion.studies.sweep import build_sweep_points
from thirdeye.fusion.studies.trial_cluster import run_trials_on_cluster
from thirdeye.fusion.studies.trials import Trial
from thirdeye.pipeline.extraction.workers import WorkerConfig

SMALL_SETTINGS = {"steps": 1, "optimiser": "adamw", "model.v3_widths": [16, 16], "model.v3_blocks": [1, 1]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("32,64, 128", [32, 64, 128]),
        ("[96,128],null", [[96, 128], None]),
        ("true,false", [True, False]),
        ("mine:Net", ["mine:Net"]),
        ("[edges,layout],[]", [["edges", "layout"], []]),
    ],
)
def test_values_are_split_at_top_level_commas(text, expected):
    assert parse_setting_lists(None, None, [f"key={text}"]) == {"key": expected}


@pytest.mark.parametrize("assignments", [["key"], ["=1"], ["key="], ["key=[1"], ["key=1", "key=2"], ["key=1,2"]])
def test_malformed_setting_is_rejected(assignments):
    with pytest.raises(click.BadParameter):
        parse_settings(None, None, assignments)


def test_unknown_setting_suggests_the_nearest(cli, template):
    for command in "train", "ablate":
        assert "optimiser" in cli.fails(command, "--set optimizer=adamw --cache", template / "photos.zarr")
    assert not Path("runs").exists()


def test_sweep_is_the_product_of_its_values():
    points = build_sweep_points({"epochs": [1, 2], "augment.crop": [[8, 8], "../up"]}, {})
    assert [point.labels for point in points[:2]] == [
        ["epochs=1", "augment.crop=[8,8]"],
        ["epochs=1", "augment.crop=../up"],
    ]
    assert points[3].relative_path.parts == ("augment.crop=..%2Fup", "epochs=2") and len(points) == 4


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"sweep": {"seed": [1, 2]}}, "`seeds`"),
        ({"sweep": {"model.bins": 32}}, "model.bins"),
        ({"sweep": {"model.bins": [32, 32.0]}}, "same recipe"),
        ({"sweep": {"model.bins": [32]}, "settings": {"model.bins": 8}}, "both"),
        ({"sweep": {"steps": range(1, 1002)}}, "1,001"),
        ({"seeds": 0}, "`seeds`"),
        ({"arms": "no-memory"}, "`arms`"),
    ],
)
def test_invalid_sweep_is_rejected_before_training(template, arguments, pattern):
    with pytest.raises(thirdeye.ConfigurationError, match=pattern):
        ablate(template / "photos.zarr", **arguments)
    assert not Path("runs").exists()


@pytest.fixture(scope="module")
def run_sweep(template, tmp_path_factory):
    """A function that runs one sweep of two values and two seeds, which has already finished."""
    arguments = {"out": tmp_path_factory.mktemp("sweep"), "sweep": {"model.bins": [8, 16]}, "seeds": 2}

    def call_ablate(**changes):
        return ablate(template / "photos.zarr", **{"settings": SMALL_SETTINGS, **arguments, **changes})

    call_ablate()
    return call_ablate


def test_sweep_trains_each_value_and_seed(run_sweep):
    result = run_sweep()
    assert [row["arm"] for row in result.rows] == ["model.bins=8", "model.bins=16"]
    assert (result.rows[1]["against"], result.rows[1]["differences"]) == ("model.bins=8", "model.bins: 8 → 16")
    record = Run(Path(result.table).parent / "model.bins=16/full/seed-1").read_record()
    assert (record.recipe.model.bins, record.recipe.seed, record.recipe.optimiser) == (16, 1, "adamw")
    assert [(item.thirdeye, item.torch, item.device) for item in record.environments] == [
        (thirdeye.__version__, torch.__version__, "cpu")
    ]
    assert "| arm | AbsRel | SqRel | RMSE | log-RMSE | δ1 | δ2 | δ3 |" in Path(result.markdown).read_text()


def test_finished_sweep_loads_no_network(run_sweep, monkeypatch, read_files):
    expected = run_sweep()
    files = read_files(Path(expected.table).parent)
    monkeypatch.delattr(trials, "train")
    monkeypatch.delattr(Run, "load_network")
    assert run_sweep() == expected
    assert read_files(Path(expected.table).parent) == files


def test_deleted_output_is_rendered_again(run_sweep, monkeypatch):
    expected = run_sweep()
    plot = Path(expected.plot).rename("plot.png")
    rendered = []
    monkeypatch.setattr(
        ablation_outputs, "_render_outputs", lambda *_: rendered.append(plot.move(expected.plot)) or expected
    )
    run_sweep()
    assert rendered


def test_changed_setting_does_not_reuse_runs(run_sweep):
    with pytest.raises(thirdeye.RunError, match=r"other settings.*`out`"):
        run_sweep(settings=SMALL_SETTINGS | {"steps": 2})


def test_failed_run_does_not_stop_the_others(template, monkeypatch):
    def train_or_diverge(cache, directory, recipe, **_):
        attempted_rates.append(recipe.learning_rate)
        raise thirdeye.RunError("diverged")

    attempted_rates = []
    monkeypatch.setattr(trials, "train", train_or_diverge)
    with pytest.raises(thirdeye.RunError, match=r"2 of 2 runs failed.*diverged"):
        ablate(template / "photos.zarr", sweep={"learning_rate": [9, 1]})
    assert attempted_rates == [9, 1]


def test_compare_groups_seeds(run_sweep):
    sweep = run_sweep()
    directories = [Path(sweep.table).parent / f"model.bins={bins}/full" for bins in (8, 16)]
    rows = thirdeye.compare([Path(sweep.table).parent]).rows
    errors = [
        np.mean([metrics["abs_rel"] for *_, metrics in json.loads(path.read_text())[0]])
        for path in directories[1].glob("*/scores-*.json")
    ]
    assert [(row["model"], row["seeds"]) for row in rows] == [("model.bins=8/full", 2), ("model.bins=16/full", 2)]
    assert rows[1]["abs_rel"] == pytest.approx(np.mean(errors))
    assert rows[1]["abs_rel_seed_deviation"] == pytest.approx(np.std(errors, ddof=1))


def test_seeds_of_one_training_keep_their_rows(run_sweep):
    result = thirdeye.compare([Path(run_sweep().table).parent / "model.bins=8/full"])
    assert [row["model"] for row in result.rows] == ["seed-0", "seed-1"]
    errors = [row["abs_rel"] for row in result.rows]
    assert f"AbsRel {np.mean(errors):.4f} ({np.std(errors, ddof=1):.4f})" in result.notes[-1]


def test_only_distinct_seeds_of_one_training_are_grouped(run_sweep):
    base = Run(Path(run_sweep().table).parent / "model.bins=8/full/seed-0").read_record()

    def change_record(changes, **fields):
        return base.model_copy(update={"recipe": base.recipe.apply_changes(changes), **fields})

    records = {
        "a": base,
        "other-setting": change_record({"seed": 1, "warmup": 0.5}),
        "b": change_record({"seed": 1}),
        "copy": base,
        "other-data": change_record({"seed": 2}, content="changed"),
        "unfinished": change_record({"seed": 3}, finished=False),
    }
    groups = group_by_seed(["files", *records], records)
    assert groups == [["files"], ["a", "b"], ["other-setting"], ["copy"], ["other-data"], ["unfinished"]]
    assert list(name_groups(groups[:2], {"files": Path("files"), "a": Path("x/a"), "b": Path("x/b")})) == ["files", "x"]
    assert list(name_groups(groups[:2], {name: Path(name) for name in ("files", "a", "b")})) == ["files", "a"]


@pytest.fixture(scope="module")
def cluster_workers():
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0", "processes": False}
    with LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster:
        yield WorkerConfig(scheduler=cluster.scheduler_address)


def test_cluster_runs_every_trial_and_returns_run_errors(cluster_workers):
    def record_trial(trial, callback):
        callback("loss/total", 1.0, 1)
        trial.run.directory.mkdir()
        if trial.recipe.seed == 1:
            raise thirdeye.RunError("diverged")

    pending = [Trial(Run(f"out/seed-{seed}"), Recipe(seed=seed), {}) for seed in range(3)]
    outcomes = run_trials_on_cluster(pending, record_trial, cluster_workers)
    errors = {trial.recipe.seed: error for trial, error in outcomes}
    assert errors == {0: None, 1: "diverged", 2: None}
    assert all(trial.run.directory.is_dir() for trial in pending)


def test_worker_stops_training_when_the_client_is_interrupted(cluster_workers, wait_until, monkeypatch):
    def train_until_cancelled(trial, callback):
        (trial.run.directory.parent / "started").touch()
        with pytest.raises(CancelledError):
            wait_until(lambda: callback("loss/total", 1.0, 1))
        trial.run.directory.mkdir()

    def interrupt_once_started(_):
        wait_until(Path("out/started").exists)
        raise KeyboardInterrupt

    monkeypatch.setattr(trial_cluster, "time", SimpleNamespace(sleep=interrupt_once_started))
    with pytest.raises(KeyboardInterrupt):
        list(run_trials_on_cluster([Trial(Run("out/seed-0"), Recipe(), {})], train_until_cancelled, cluster_workers))
    wait_until(Path("out/seed-0").exists)
