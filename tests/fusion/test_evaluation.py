import csv
import math
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import thirdeye
from thirdeye.common.errors import ConfigurationError, DataError
from thirdeye.common.geometry.images import resize_depth, uncrop_depth
from thirdeye.fusion import demo
from thirdeye.fusion.evaluation.predictors import RunPredictor
from thirdeye.fusion.model.refinement import Refinement
from thirdeye.fusion.runs.run import Run
from thirdeye.pipeline.cache import Cache

EVAL_PREDICTIONS = "eval --predictions p --cache store/photos.zarr"


@pytest.mark.parametrize("seed", range(10))
def test_uncrop_depth_inverts_crop_and_resize(seed):
    generator = np.random.default_rng(seed)
    top, left, rows, columns = generator.integers(4, 20, 4)
    ramp = np.add.outer(np.arange(90.0), 100 * np.arange(100.0)).astype(np.float32)
    box = (top, left, 3 * rows, 3 * columns)
    restored = uncrop_depth(resize_depth(ramp, ramp.shape, box, (rows, columns)), ramp.shape, box, ramp.shape)
    interior = np.s_[top + 1 : top + 3 * rows - 1, left + 1 : left + 3 * columns - 1]
    assert restored.shape == ramp.shape
    np.testing.assert_allclose(restored[interior], ramp[interior], rtol=1e-5)


@pytest.fixture
def predictions(cache):
    """Write the test frames' ground truth to p/ as predictions, with the first frame's depth doubled."""
    Path("p/test/images").mkdir(parents=True)
    for number in range(35, 40):
        ground_truth = np.asarray(Image.open(f"photos/test/depth/{number}.png")) / 1000
        np.save(f"p/test/images/{number}.npy", ground_truth * (2 if number == 35 else 1))


def test_scores_are_means_over_images(cli, predictions):
    result = cli.json(EVAL_PREDICTIONS, "--out scored")
    assert (result["frames"], result["abs_rel"], result["delta1"]) == (5, pytest.approx(0.2), pytest.approx(0.8))
    rows = list(csv.DictReader(Path("scored/scores.csv").read_text().splitlines()))
    assert [float(row["abs_rel"]) for row in rows] == pytest.approx([1, 0, 0, 0, 0], abs=1e-6)
    assert "Worst: test/images/35" in Path("scored/report.html").read_text()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (None, "lacks the prediction"),
        (np.full((32, 48), np.nan), "NaN"),
        (np.ones((48, 32)), "aspect ratio"),
        (np.array([{}]), "Cannot read"),
    ],
)
def test_invalid_prediction_error_names_the_file(cache, predictions, array, message):
    path = Path("p/test/images/37.npy")
    if array is None:
        path.unlink()
    else:
        np.save(path, array)
    with pytest.raises(DataError, match=message) as error:
        thirdeye.evaluate(cache=cache, predictions="p")
    assert str(path) in str(error.value)


def test_eval_without_a_run_suggests_training(cli):
    assert "thirdeye train" in cli.fails("eval")


def test_eval_rejects_a_directory_that_is_not_a_run(cli, photos):
    assert "not a run" in cli.fails("eval --run photos")


@pytest.mark.parametrize(
    ("kwargs", "pattern"),
    [({"protocol": "eigen-652"}, "folder-full.*'eigen-652'"), ({"align": "mean"}, "scale-shift.*'mean'")],
)
def test_invalid_choice_error_lists_the_valid_choices(cache, kwargs, pattern):
    with pytest.raises(ConfigurationError, match=pattern):
        thirdeye.evaluate(cache=cache, predictions="p", **kwargs)


@pytest.mark.parametrize(("reference_focal", "expected_max_depth"), [(40, 12), (20, 24)])
def test_refined_depth_is_clamped_to_three_times_the_network_range(
    template, trained_run, reference_focal, expected_max_depth
):
    # The network's range ends at 4 m at `reference_focal`, and the frames' focal length is 40 px. The bound that
    # `predict` applies is therefore 3 * 4 m * 40 / reference_focal.
    cache = Cache.open(template / "photos.zarr")
    rows = cache.list_frames("test")[:1]
    predictor = RunPredictor.from_run(Run(trained_run), cache, rows, device="cpu")
    network = predictor.network.requires_grad_(False)
    network.bins.prior.copy_(torch.linspace(0, math.log(4), len(network.bins.prior)))
    network.log_focal.fill_(math.log(reference_focal))
    network.refinement = Refinement("metres")
    network.refinement.shares.zero_()  # with an infinite tolerance, the refined depth equals the prior
    network.refinement.tolerance.fill_(math.inf)
    prior = torch.full((1, 1, 32, 48), 50.0)
    prior[..., :24] = 10
    (depth,) = replace(predictor, perturb=lambda batch: batch | {"prior": prior})(rows)
    assert depth[:, :24] == pytest.approx(10, rel=1e-5)
    assert depth[:, 24:] == pytest.approx(expected_max_depth, rel=1e-5)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_escapes_frame_ids(cli, photos, write_frame):
    name = '<i>=1+1, "$\\frac$ é'
    shutil.rmtree("photos/test")
    write_frame("photos", name, 99, "test")
    cli("extract --dataset folder --root photos --preset classical --depth-scale 1000")
    cli("train --cache store/photos.zarr --steps 2")
    cli("eval --out .")
    cli("cache show store/photos.zarr --split test")
    page = ParsedPage("report.html")
    assert name in page.text and "i" not in {tag for tag, _ in page.tags}
    sources = [attributes[key] for _, attributes in page.tags for key in ("src", "href") if key in attributes]
    # 3 charts, 3 legends, and 3 frames of 4 panels plus 2 for each of 3 cues.
    assert len(sources) == 3 + 3 + 3 * (4 + 2 * 3)
    assert all(source.startswith("data:image/") for source in sources)
    assert list(csv.reader(Path("scores.csv").read_text().splitlines()))[1][0] == f"test/images/{name}"


def test_demo_prints_commands_that_reproduce_its_output(cli, monkeypatch):
    for name, value in {"SCENE_COUNT": 6, "IMAGE_SIZE": "32x32", "STEP_COUNT": 3}.items():
        monkeypatch.setattr(demo, name, value)
    output = cli("demo --preset classical").stdout
    assert "mean depth map" in output and Path("demo/report.html").exists()
    shutil.rmtree("demo")
    commands = [line.removeprefix("$ thirdeye ") for line in output.splitlines() if line.startswith("$")]
    assert [command.split()[0] for command in commands] == ["extract", "train", "eval"]
    assert all(cli(command).stdout in output for command in commands)


def test_cue_noise_is_deterministic_and_reported_separately(cli, cache):
    cli("train --steps 2 --cache", cache)
    clean, noisy = cli.json("eval"), cli.json("eval --noise edges")
    assert noisy["abs_rel"] != clean["abs_rel"] and noisy["report"] != clean["report"]
    assert noisy["noise"] == ["edges"] and cli.json("eval --noise edges") == noisy


def test_noise_requires_an_input_cue(trained_run):
    with pytest.raises(ConfigurationError, match="takes no cue 'context'"):
        thirdeye.evaluate(trained_run, noise=["context"], out="out")


def test_transfer_note_names_specialists_fitted_on_the_target(cli, cache, monkeypatch):
    monkeypatch.setattr("probes.Watched.fitted_on", lambda self: ["scenes (room): 9 training frames at 32x32"])
    cli("extract --dataset folder --root photos --specialist edges=probes:Watched")
    cli("extract --dataset scenes --scenes 4 --size 32x32 --preset classical --specialist edges=probes:Watched")
    cli("train --steps 1 --cache", cache)
    output = cli("eval --cache store/scenes.zarr --align median").stdout
    assert "not zero-shot: edges=probes:Watched was fitted on scenes" in output
    assert "median scaling" in output


def test_lidar_scenes_train_on_sparse_depth_and_score_on_dense_depth(cli):
    cli("extract --dataset scenes --kinds street --scenes 2 --size 96x320 --lidar --preset classical")
    tree = thirdeye.open_cache("store/scenes.zarr")
    sparse, dense = tree["depth/value"].values[0], tree["truth/depth/value"].values[0]
    rows, columns = np.nonzero(sparse > 0)
    assert 0.02 < len(rows) / sparse.size < 0.04 and np.array_equal(sparse[rows, columns], dense[rows, columns])
    fx, fy, cx, cy = tree["intrinsics"].values[0]
    elevations = np.arctan2((cy - rows) / fy, np.hypot((columns - cx) / fx, 1))
    assert np.degrees(elevations).max() == pytest.approx(2, abs=0.2)
    cli("train --cache store/scenes.zarr --steps 2")
    assert "boundary_f1" in cli.json("eval")
