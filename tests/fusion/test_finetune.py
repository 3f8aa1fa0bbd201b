"""`finetune`: the chained stages, the checks before extraction, and depth unit detection."""

import shlex
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import thirdeye
from thirdeye.commands.settings import parse_settings
from thirdeye.common.errors import DataError, OutputError, RunError
from thirdeye.fusion.finetune.stages import format_command
from thirdeye.fusion.runs.run import Run
from thirdeye.fusion.training.depth_unit_check import compute_depth_ratio, suggest_depth_scale
from thirdeye.fusion.training.losses import compute_distillation_loss
from thirdeye.pipeline.cache import Cache


@pytest.fixture
def recording(write_frame):
    """Like the frames of `trained_run`, with all depths doubled."""
    for index in range(20):
        write_frame("walk", f"{index:02d}", 100 + index)
        path = f"walk/depth/{index:02d}.png"
        Image.fromarray(2 * np.asarray(Image.open(path))).save(path)
    Path("walk/images").rename("walk/rgb")
    Path("walk/camera.txt").write_text("40 0 23.5\n0 40 15.5\n0 0 1")


def test_finetune_learns_the_scale_and_prints_equivalent_commands(cli, read_files, trained_run, recording):
    result = cli.json("finetune walk --steps 10 --init", trained_run)
    assert result["helped"] and result["before"]["abs_rel"] > 0.4 and result["after"]["abs_rel"] < 0.2
    assert result["after"]["abs_rel"] < 1.1 * result["scaled"]["abs_rel"] < 0.25
    assert Path(result["report"]).is_file()
    # The final run has trained on all 20 frames, so only the other may be scored.
    assert (result["run"], result["scored_run"]) == (str(Path("runs/walk")), str(Path("runs/walk-held-out")))
    assert len(Cache.open("store/walk-all.zarr").list_frames("train")) == 20
    assert "walk-held-out" in cli.fails("eval --run runs/walk --cache store/walk.zarr")

    weights = read_files("runs/walk")["best.safetensors"]
    assert "--run runs/walk\n" in cli("finetune walk --steps 10 --init", trained_run).stdout
    assert read_files("runs/walk")["best.safetensors"] == weights

    Path("store").rename("first-store")
    Path("runs").rename("first-runs")
    outputs = [cli.json(*map(Path, shlex.split(command)[1:])) for command in result["commands"]]
    assert outputs[3]["abs_rel"] == pytest.approx(result["after"]["abs_rel"])
    assert (outputs[-1]["run"], outputs[-1]["frames"]) == (result["run"], 20)


def test_starting_weights_are_kept_if_validation_does_not_improve(cli, trained_run, recording):
    paths = sorted(Path("walk/depth").iterdir())
    for path in paths[:3] + paths[14:]:  # only the training frames keep their doubled depth
        Image.fromarray(np.asarray(Image.open(path)) // 2).save(path)
    assert "did not help" in cli("finetune walk --steps 3 --init", trained_run).stdout
    before, after = (thirdeye.load(run)("walk/rgb/19.png") for run in (trained_run, "runs/walk"))
    assert after == pytest.approx(before, rel=1e-4)


def test_duplicates_of_test_frames_are_excluded_from_training(cli, trained_run, recording):
    for directory, name in product(("rgb", "depth"), ("00", "05")):
        shutil.copy(f"walk/{directory}/19.png", f"walk/{directory}/{name}.png")
    result = cli("finetune walk --steps 2 --no-refit --init", trained_run)
    assert "2 frames (rgb/05, rgb/00)" in result.stderr
    assert "on 10 frames" in result.stderr and "3 of 3 frames" in result.stdout


def test_several_recordings_train_one_run_and_stated_splits_stay_held_out(
    cli, trained_run, recording, template, monkeypatch
):
    monkeypatch.setattr("thirdeye.fusion.reports.evaluation.write_report", lambda *_: None)  # plots are slow
    shutil.copytree(template / "photos", "photos", ignore=shutil.ignore_patterns("[0-2][1-9].png"))
    options = "--depth-scale photos=500 --intrinsics photos=40,40,23.5,15.5 --max-frames walk=12 --set batch_size=2"
    result = cli.json("finetune walk photos --steps 1", options, "--init", trained_run)
    walk, photos = result["recordings"]
    assert "2 of 2 frames" in walk["coverage"] and "5 of 5 frames" in photos["coverage"]
    assert result["after"]["abs_rel"] == pytest.approx((walk["after"]["abs_rel"] + photos["after"]["abs_rel"]) / 2)
    record = Run(result["run"]).read_record()
    assert [Path(source.cache).name for source in record.sources] == ["walk-all.zarr", "photos.zarr"]
    assert record.recipe.batch_size == 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a b --cache one.zarr", "one.zarr"),
        ("a/walk b/walk", "--cache b/walk="),
        ("a --poses one.txt --poses two.txt", "more than once"),
        ("a b --labels b=lidar", "'lidar'"),
        ("a --intrinsics a=1,x", "'1,x'"),
    ],
)
def test_conflicting_recording_options_are_rejected(cli, arguments, expected):
    assert expected in cli.fails("finetune", arguments)


def test_options_are_scoped_to_recordings(cli, monkeypatch):
    calls = []
    monkeypatch.setattr(thirdeye, "finetune", lambda **arguments: calls.append(arguments), raising=False)
    cli("finetune a=1 b --poses a=1=x=2.txt --poses c=3.txt --split-file ./b=test=t.txt --split-file val=v.txt")
    assert calls[0]["recording_options"] == {"a=1": {"poses": "x=2.txt"}, "b": {"split_files": ("test=t.txt",)}}
    assert (calls[0]["poses"], calls[0]["split_files"]) == ("c=3.txt", ("val=v.txt",))


def test_printed_settings_are_parsed_back():
    settings = {"augment.crop": [96, 128], "learning_rate": 0.5, "augment.mirror": False, "optimiser": "adamw"}
    assert parse_settings(None, None, shlex.split(format_command("train", {"settings": settings}))[3::2]) == settings


def test_labels_without_scale_keep_the_starting_scale(trained_run, recording):
    cache = Cache.open(thirdeye.extract("recording", "walk", preset="classical", hold_out=False, limit=8).cache)
    cache.derive_snapshot(dataset=cache.manifest.dataset.model_copy(update={"metric": False})).commit()
    result = thirdeye.train("store/walk.zarr", init=trained_run, recipe="finetune", steps=3)
    assert Run(result.run).read_record().metric_sources
    images = [f"walk/{row.id}.png" for row in cache.list_frames("train")]
    before, after = (
        [np.log(np.median(model(path))) for path in images] for model in map(thirdeye.load, (trained_run, result.run))
    )
    assert np.mean(after) == pytest.approx(np.mean(before), abs=0.002)


def test_too_few_frames_are_rejected_before_extraction(cli, trained_run, recording):
    assert "ten or more" in cli.fails("finetune walk --max-frames 5 --init", trained_run)
    assert not Path("store").exists()


@pytest.fixture
def tum_millimetres(write_frame):
    """Like the frames of `trained_run`, in a TUM layout, whose default unit is 1/5000 m."""
    for index in range(20):
        write_frame("tum", f"{index:02d}", 100 + index)
    Path("tum/images").rename("tum/rgb")
    for name in "rgb", "depth":
        Path(f"tum/{name}.txt").write_text("".join(f"{index}.0 {name}/{index:02d}.png\n" for index in range(20)))
    Path("tum/camera.txt").write_text("40 0 23.5\n0 40 15.5\n0 0 1")


def test_wrong_default_unit_stops_finetune_before_extraction(cli, trained_run, tum_millimetres):
    assert "probably --depth-scale 1000" in cli.fails("finetune tum --steps 1 --init", trained_run)
    assert not Path("store").exists() and not Path("runs").exists()


@pytest.mark.parametrize("depth_scale", [1000, 5000])
def test_stated_unit_is_accepted_and_printed(cli, trained_run, tum_millimetres, depth_scale):
    output = cli(f"finetune tum --steps 1 --depth-scale {depth_scale} --no-refit --init", trained_run).stdout
    assert f"Depth unit: {depth_scale} per metre" in output


@pytest.mark.parametrize("recipe", ["default", "finetune"])
def test_wrong_default_unit_stops_train_with_init(trained_run, tum_millimetres, recipe):
    cache = thirdeye.extract("recording", "tum", preset="classical").cache
    with pytest.raises(DataError, match="--depth-scale 1000"):
        thirdeye.train(cache, recipe=recipe, init=trained_run, steps=1)
    assert not Path("runs").exists()


def test_depth_ratio_ignores_missing_pixels_and_outlier_frames():
    recorded = np.array([[0, 1], [1, np.inf]], np.float32)
    predictions = [np.full((4, 4), depth, np.float32) for depth in (4, 5, 500, np.nan)]
    assert compute_depth_ratio((predicted, recorded) for predicted in predictions) == 5


@pytest.mark.parametrize(
    ("default", "ratio", "expected"),
    [(5000, 5, 1000), (5000, 2.6, 1000), (5000, 9, 1000), (1000, 0.1, 10_000), (1000, 0.2, 5000), (1000, 4, 256)],
)
def test_suggested_unit_is_a_common_one(default, ratio, expected):
    assert suggest_depth_scale(default, ratio) == expected


def test_rejected_finetune_changes_no_file(read_files, trained_run, recording):
    options = {"init": trained_run, "run": "tuned", "steps": 1, "max_frames": 15}
    result = thirdeye.finetune("walk", **options)
    assert thirdeye.finetune("walk", **options).after == result.after
    stored_files = read_files(".")
    for overrides in {"max_frames": 20}, {"steps": 2, "max_depth": 5}, {"run": "walk", "max_frames": 20}:
        with pytest.raises(RunError, match=overrides.get("run", "tuned")):
            thirdeye.finetune("walk", **options | overrides)
    assert read_files(".") == stored_files
    Path(result.report).write_text("edited")
    with pytest.raises(OutputError, match=r"report\.html"):
        thirdeye.finetune("walk", **options)


def test_distillation_acts_only_away_from_measurements():
    mask = torch.zeros(1, 1, 16, 16)
    mask[..., 9, 3] = 1
    loss = compute_distillation_loss(torch.full_like(mask, 2), torch.zeros_like(mask), mask)
    assert loss.item() == pytest.approx(2 * 3 / 4)
