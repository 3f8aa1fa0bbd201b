"""Training from a cache: accuracy, resumption, run directories and recipes."""

import json
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import thirdeye
from thirdeye import ConfigurationError, RunError

TRAIN = "train --cache store/photos.zarr"
EXTRACT = "extract --dataset folder --root photos"


@pytest.mark.parametrize(
    ("recipe", "validation_steps"),
    [("default", [21, 42, 60]), pytest.param("paper", [21, 42, 63, 84, 100], marks=pytest.mark.slow)],
)
def test_trained_run_beats_the_mean_depth_baseline(cli, cache, recipe, validation_steps):
    step_count = validation_steps[-1]
    trained = cli.json(TRAIN, f"--steps {step_count} --batch-size 8 --recipe", recipe)
    result = cli.json("eval --baseline")
    assert result["abs_rel"] < result["baseline"]["abs_rel"] / 2
    assert cli.json("eval --split val")["abs_rel"] == pytest.approx(trained["val_abs_rel"], rel=1e-3)
    record = json.loads(Path("runs/photos/run.json").read_text())
    assert record["fingerprints"] == cli.json(EXTRACT)["fingerprints"]
    assert record["recipe"]["steps"] == step_count
    validation = EventAccumulator("runs/photos/tensorboard").Reload().Scalars("val/abs_rel")
    assert [event.step for event in validation] == validation_steps
    assert min(event.value for event in validation) == pytest.approx(trained["val_abs_rel"])


def test_training_needs_only_the_cache(cli, spawn_process, cache, photos):
    cli(EXTRACT, "--specialist edges=probes:Watched")
    cache.rename("elsewhere.zarr")
    photos.rename("moved")
    Path("job.py").write_text(
        "import sys, thirdeye\n"
        "thirdeye.evaluate(thirdeye.train('elsewhere.zarr', steps=1).run)\n"
        "assert not {'probes', 'thirdeye.specialists.registry', 'distributed'} & set(sys.modules)"
    )
    process = spawn_process("python", "job.py")
    assert process.wait() == 0, process.communicate()


def test_interrupted_run_resumes_to_identical_weights(cli, fork_process, wait_until, cache):
    command, checkpoint = f"{TRAIN} --steps 100 --batch-size 3", Path("runs/photos/last.safetensors")
    cli(command, "--run uninterrupted")
    for stop_signal in signal.SIGKILL, signal.SIGINT, signal.SIGTERM:
        previous_mtime = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        process = fork_process("thirdeye", command)
        wait_until(
            lambda previous_mtime=previous_mtime: (
                checkpoint.exists() and checkpoint.stat().st_mtime_ns != previous_mtime
            ),
            process,
        )
        process.send_signal(signal.SIGSTOP)
        assert "Another training" in cli.fails(command)
        process.send_signal(stop_signal)
        process.send_signal(signal.SIGCONT)
        message = process.communicate()[1]
        assert process.returncode in (-stop_signal, 128 + stop_signal)
        assert ("Saved runs/photos" in message) == (stop_signal != signal.SIGKILL)
    assert "resuming at step" in cli(command).stderr
    for name in "best.safetensors", "last.safetensors":
        torch.testing.assert_close(load_file(f"runs/photos/{name}"), load_file(f"uninterrupted/{name}"), atol=0, rtol=0)


def test_finished_run_is_not_overwritten(cli, cache, read_files):
    cli(TRAIN, "--steps 2")
    expected_files = {name: content for name, (content, _) in read_files("runs/photos").items()}
    assert "already finished" in cli(TRAIN, "--steps 2").stderr
    assert "never overwritten" in cli.fails(TRAIN, "--steps 3 --run runs/photos")
    assert cli.json(TRAIN, "--steps 3")["run"] == cli.json("eval")["subject"] == "runs/photos-2"
    assert {name: content for name, (content, _) in read_files("runs/photos").items()} == expected_files


def test_directory_that_is_not_a_run_is_not_modified(cache, read_files):
    expected_files = read_files("photos")
    with pytest.raises(RunError, match="not a run"):
        thirdeye.train(cache, "photos")
    assert read_files("photos") == expected_files


def test_run_keeps_its_cue_versions_after_reextraction(cli, cache):
    cli(TRAIN, "--steps 30 --run first")
    initial_scores = cli.json("eval --run first")
    cli(EXTRACT, "--specialist blur=classical")
    Path("frozen.toml").write_text("learning_rate = 1e-12")
    cli(TRAIN, "--steps 1 --init first --run added --recipe frozen.toml")
    added = cli.json("eval --run added")
    assert "blur" in added["fingerprints"]
    assert added["abs_rel"] == pytest.approx(initial_scores["abs_rel"], rel=1e-3)
    cli(EXTRACT, "--specialist edges=probes:Watched")
    assert cli.json("eval --run first") == initial_scores
    assert cli.json("eval --run first --current-cues")["abs_rel"] != initial_scores["abs_rel"]
    cli("cache prune --force", cache)
    assert "--current-cues" in cli.fails("eval --run first")
    cli(TRAIN, "--steps 1 --init first")


def test_frames_without_valid_depth_are_counted(cli, cache):
    for path in "train/depth/00.png", "val/depth/30.png", "test/depth/35.png":
        Image.fromarray(np.zeros((32, 48), np.uint16)).save(f"photos/{path}")
    assert "No valid depth, so excluded from training and scoring: 3 frames" in cli(EXTRACT).stderr
    assert "no valid depth: 2 frames (train/images/00, val/images/30)" in cli(TRAIN, "--epochs 1 --batch-size 1").stderr
    result = cli.json("eval")
    assert (result["frames"], result["frames_without_truth"]) == (4, 1)
    assert np.isfinite(result["silog"])


@pytest.mark.slow
def test_torchrun_matches_one_process(cli, spawn_process, cache):
    """Batches of 5 divide unevenly, as do the 5 validation frames."""
    command = f"{TRAIN} --steps 6 --batch-size 5"
    single_process = cli.json(command, "--run single_process")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torchrun = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --no-python --"
    program = Path(sys.executable).with_name("thirdeye")
    results = []
    for arguments in f"{command} --run distributed", "eval --run distributed":
        process = spawn_process(
            "torchrun", torchrun, program, arguments, "--json", env={"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        )
        output, message = process.communicate(timeout=180)
        assert process.returncode == 0, message
        results.append(json.loads(output))
    assert results[0]["val_abs_rel"] == pytest.approx(single_process["val_abs_rel"], rel=1e-3)
    assert results[1]["frames"] == 5
    assert results[1]["abs_rel"] == pytest.approx(cli.json("eval --run single_process")["abs_rel"], rel=1e-3)


def test_two_ranks_match_one_process(cli, fork_process, cache):
    """The ranks get the environment variables that torchrun would set."""
    command = f"{TRAIN} --steps 3 --batch-size 5 --json"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    environment |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [fork_process("thirdeye", command, env=environment | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    assert [rank.wait(timeout=180) for rank in ranks] == [0, 0], ranks[0].read_output()
    expected = json.loads(cli(command, "--run single_process").stdout)["val_abs_rel"]
    assert json.loads(ranks[0].read_output()[0])["val_abs_rel"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "error_type", "message"),
    [
        ("epoch = 3", ConfigurationError, "did you mean 'epochs'"),
        ("[model]\nv2_width = 30", ConfigurationError, r"model\.v2_width"),
        ("epochs = ", ConfigurationError, r"Cannot read the recipe mine\.toml"),
        ("base = 'best'", ConfigurationError, "base='best'"),
        ("without = ['colour']", ConfigurationError, "no cue 'colour'"),
        ("learning_rate = 1e30\nsteps = 3", RunError, "diverged"),
    ],
)
def test_invalid_recipe_raises(template, text, error_type, message):
    Path("mine.toml").write_text(text)
    with pytest.raises(error_type, match=message):
        thirdeye.train(template / "photos.zarr", recipe="mine.toml")


def test_recipe_with_bom_and_crlf_overrides_its_base(cli, cache):
    Path("mine.TOML").write_text(
        'base = "paper"\n\nsteps = 1\n[model]\nmemory_slots = 0\n', "utf-8-sig", newline="\r\n"
    )
    cli(TRAIN, "--recipe mine.TOML --without edges")
    record = json.loads(Path("runs/photos/run.json").read_text())
    assert (record["recipe"]["model"]["memory_slots"], record["recipe"]["model"]["upsampling"]) == (0, "guided")
    assert list(record["cues"]) == ["layout", "normals"]


def test_corrupt_weights_raise_run_error(cli, cache):
    cli(TRAIN, "--steps 1")
    content = bytearray((best := Path("runs/photos/best.safetensors")).read_bytes())
    content[-100] ^= 1
    best.write_bytes(content)
    with pytest.raises(RunError, match=r"best\.safetensors is damaged"):
        thirdeye.evaluate("runs/photos")


def test_init_merges_model_settings_that_fit_the_weights(cli, cache):
    Path("narrow.toml").write_text("[model]\nv2_width = 16")
    Path("ungated.toml").write_text("[model]\ngating = false")
    cli(TRAIN, "--steps 1 --run first --recipe narrow.toml")
    cli(TRAIN, "--steps 1 --init first --run second --recipe ungated.toml")
    model = json.loads(Path("second/run.json").read_text())["recipe"]["model"]
    assert (model["v2_width"], model["gating"]) == (16, False)
    assert "model.v2_width = 64" in cli.fails(TRAIN, "--init first --run third --recipe paper")
    assert not Path("third").exists()


@pytest.mark.slow
def test_lidar_training_predicts_far_sky_and_near_wall(cli):
    """Depth covers only the lower half: a wall at 8 m on the left, and a road up to 60 m below the sky on the right."""
    for index in range(8):
        rgb, depth = np.zeros((32, 256, 3), np.uint8), np.zeros((32, 256), np.uint16)
        rgb[:, :128, 0], rgb[:16, 128:, 2], rgb[16:, 128:, 1] = 150 + 10 * index, 255, 100
        depth[16:, :128], depth[16:, 128:] = 8 * 256, 256 * np.geomspace(60, 4, 16)[:, None]
        for kind, pixels in ("images", rgb), ("depth", depth):
            Path("street", kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"street/{kind}/{index}.png")
    cli("extract --dataset folder --root street --depth-scale 256 --preset none --specialist layout=probes:BlueIsSky")
    Path("uncropped.toml").write_text("augment.crop = [32, 256]")
    cli("train --cache store/street.zarr --steps 60 --recipe uncropped.toml")
    cli("predict street/images/0.png --out o --run runs/street")
    top_rows = np.load("o/0.npy")[:10]
    assert np.median(top_rows[:, :90]) == pytest.approx(8, rel=0.1)
    assert np.median(top_rows[:, 140:]) > 45
