"""A cache and a run of each format, which every later version must load without loss. Never regenerate them.

Each directory holds six rendered rooms of 32x48 with the classical cues, a narrow network that trained on them,
and expected.json, with the values that the writing version read. The cache of format 2 is compact, and also has a
context and a float16 prior. Its run refines that prior, and stores its training frames' features.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import thirdeye
from thirdeye.fusion.runs.run import BEST_WEIGHTS_FILE, CHECKPOINT_FILE, Run


@pytest.fixture
def expected(version):
    shutil.copytree(Path(__file__).parent / f"format_{version}", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("version", [1, 2])
def test_cache_verifies_and_decodes_unchanged(cli, read_arrays, expected):
    assert cli.json("cache verify scenes.zarr")["frames"] == 18
    arrays = read_arrays("scenes.zarr")
    assert {key: np.nanmean(arrays[key], dtype=float) for key in expected["means"]} == pytest.approx(expected["means"])
    assert cli.json("train --cache scenes.zarr --steps 1")["frames"] == 12


@pytest.mark.parametrize("version", [1])
def test_run_evaluates_predicts_and_resumes(cli, expected):
    assert cli.json("eval --run run")["abs_rel"] == pytest.approx(expected["abs_rel"], rel=1e-3)
    image = thirdeye.CueDataset("scenes.zarr", "test")[0]["image"]
    assert thirdeye.load("run")(image).mean() == pytest.approx(expected["depth"], rel=1e-3)
    initial_state = Run("run").load_tensors(CHECKPOINT_FILE)[1]
    assert 0 < initial_state["step"] < 60 and not Run("run").read_record().finished
    output = cli("train --cache scenes.zarr --run run --recipe recipe.toml").stderr
    final_state = Run("run").load_tensors(CHECKPOINT_FILE)[1]
    assert f"resuming at step {initial_state['step']}" in output and final_state["step"] == 60
    initial_losses = initial_state["history"]["loss"]
    assert final_state["history"]["loss"][: len(initial_losses)] == initial_losses


@pytest.mark.parametrize("version", [2])
def test_run_with_prior_evaluates_and_predicts(cli, expected):
    assert cli.json("eval --run run")["abs_rel"] == pytest.approx(expected["abs_rel"], rel=1e-3)
    for name in "Colours", "Brightness":
        cli(f"specialists trust fixture_cues:{name}")
    prediction = thirdeye.load("run").predict(thirdeye.CueDataset("scenes.zarr", "test")[0]["image"])
    assert prediction.depth.mean() == pytest.approx(expected["depth"], rel=1e-3)
    assert prediction.uncertainty.mean() == pytest.approx(expected["uncertainty"], rel=1e-3)
    assert "already finished" in cli("train --cache scenes.zarr --run run --recipe recipe.toml").stderr


@pytest.mark.parametrize("version", [1, 2])
def test_tensors_keep_their_stored_names(cli, expected):
    cli("train --cache scenes.zarr --run new --recipe recipe.toml --steps 1")
    for name in BEST_WEIGHTS_FILE, CHECKPOINT_FILE:
        assert load_file(f"new/{name}").keys() == load_file(f"run/{name}").keys()
