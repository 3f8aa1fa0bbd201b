"""Stored runs of formats 3 and 4, which every later version must open.

tests/run_format_3/finetuned is the run of tests/format_1, fine-tuned on that directory's cache, with float16 matrices.
tests/run_format_4/run trained on the same cache without `layout`, with the architecture settings that format 4 added.
Each expected.json holds the results of the version that wrote the run.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import thirdeye
from thirdeye.fusion.runs.depth_statistics import DEPTH_STATISTICS_FILE, load_depth_statistics
from thirdeye.fusion.runs.run import Run

TESTS_DIRECTORY = Path(__file__).parents[1]


@pytest.fixture
def stored_run():
    shutil.copytree(TESTS_DIRECTORY / "format_1/scenes.zarr", "scenes.zarr")
    return Path(shutil.copytree(TESTS_DIRECTORY / "run_format_3/finetuned", "finetuned"))


def test_format_3_run_scores_and_predicts(stored_run):
    expected = json.loads((TESTS_DIRECTORY / "run_format_3/expected.json").read_text())
    assert Run(stored_run).read_record().format == 3
    assert thirdeye.evaluate(stored_run).scores[0].means["abs_rel"] == pytest.approx(expected["abs_rel"], rel=1e-3)
    image = thirdeye.CueDataset("scenes.zarr", "test")[0]["image"]
    assert thirdeye.load(stored_run)(image).mean() == pytest.approx(expected["depth"], rel=1e-3)


def test_format_4_run_scores_and_predicts():
    shutil.copytree(TESTS_DIRECTORY / "format_1/scenes.zarr", "scenes.zarr")
    run = shutil.copytree(TESTS_DIRECTORY / "run_format_4/run", "run")
    expected = json.loads((TESTS_DIRECTORY / "run_format_4/expected.json").read_text())
    record = Run(run).read_record()
    assert (record.format, record.recipe.revision, list(record.label_fingerprints)) == (4, 2, ["layout"])
    assert [(environment.thirdeye, environment.device) for environment in record.environments] == [("0.4.0", "cpu")]
    assert thirdeye.evaluate(run).scores[0].means["abs_rel"] == pytest.approx(expected["abs_rel"], rel=1e-3)
    image = thirdeye.CueDataset("scenes.zarr", "test")[0]["image"]
    assert thirdeye.load(run)(image).mean() == pytest.approx(expected["depth"], rel=1e-3)


def test_stored_depth_statistics_match_the_training_frames(stored_run):
    dataset = thirdeye.CueDataset("scenes.zarr", "train")
    frames = [dataset[index] for index in range(len(dataset))]
    focals = [float(frame["intrinsics"][0]) for frame in frames]
    mean_focal = np.exp(np.log(focals).mean())
    depths = np.concatenate(
        [frame["depth"][frame["valid"]] * mean_focal / focal for frame, focal in zip(frames, focals, strict=True)]
    )
    statistics = load_depth_statistics(Run(stored_run))
    assert statistics.focal == pytest.approx(mean_focal, rel=1e-4)
    # The stored quantiles come from a sample of the pixels.
    assert [statistics.median, statistics.far] == pytest.approx(np.quantile(depths, [0.5, 0.99]), rel=0.05)


def test_corrupt_depth_statistics_raise_run_error(stored_run):
    content = bytearray((stored_run / DEPTH_STATISTICS_FILE).read_bytes())
    content[-1] ^= 1
    (stored_run / DEPTH_STATISTICS_FILE).write_bytes(content)
    with pytest.raises(thirdeye.RunError, match=DEPTH_STATISTICS_FILE):
        thirdeye.load(stored_run)


def test_newer_format_raises_run_error(stored_run):
    record = json.loads((stored_run / "run.json").read_text())
    (stored_run / "run.json").write_text(json.dumps(record | {"format": 99}))
    with pytest.raises(thirdeye.RunError, match="format 99"):
        thirdeye.load(stored_run)
