"""`sparse_depth` in `DepthModel`'s methods and in `eval`."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import thirdeye
from thirdeye.common.geometry.calibration import Calibration
from thirdeye.fusion.sparse_depth import fitting
from thirdeye.fusion.sparse_depth.network import SparseDepthNetwork
from thirdeye.fusion.sparse_depth.patterns import Pattern
from thirdeye.fusion.sparse_depth.points import SparseDepth, convert_to_points

SIZE = 32, 48


@pytest.fixture(scope="module")
def model(trained_run):
    return thirdeye.load(trained_run)


@pytest.fixture
def frame(template):
    """An image, its depth in metres, and a map of 96 measurements."""
    rgb, depth = (np.array(Image.open(template / f"photos/test/{name}/35.png")) for name in ("images", "depth"))
    measured = np.zeros(SIZE)
    measured[2::4, 2::4] = depth[2::4, 2::4] / 1000
    return rgb, depth / 1000, measured


def list_points(measured):
    rows, columns = np.nonzero(measured)
    return np.column_stack([columns, rows, measured[rows, columns]])


def test_points_reduce_error(model, frame):
    rgb, depth, measured = frame
    prediction = model.predict(rgb, sparse_depth=1.5 * measured)
    assert np.abs(prediction.depth / (1.5 * depth) - 1).mean() < 0.8 * np.abs(model(rgb) / depth - 1).mean()
    assert prediction.sparse_points == pytest.approx(list_points(1.5 * measured))


def test_map_equals_points(model, frame):
    rgb, _, measured = frame
    expected = model.predict(rgb, sparse_depth=measured).depth
    points = list_points(measured)
    for sparse_depth in points.tolist(), torch.from_numpy(points), np.ma.masked_equal(measured - (measured == 0), -1):
        assert np.array_equal(model.predict(rgb, sparse_depth=sparse_depth).depth, expected)


@pytest.mark.parametrize(
    "sparse_depth", [[], np.zeros(SIZE), np.full(SIZE, np.nan), [[1, 1, np.inf], [1, 1, -1], [48, 1, 2], [1, -1, 2]]]
)
def test_no_points_change_nothing(model, frame, sparse_depth):
    expected, actual = model.predict(frame[0]), model.predict(frame[0], sparse_depth=sparse_depth)
    assert np.array_equal(actual.depth, expected.depth) and np.array_equal(actual.uncertainty, expected.uncertainty)
    assert actual.sparse_points is None


def test_points_are_in_letterboxed_pixels(model, frame):
    rgb, measured = frame[0].repeat(4, 0).repeat(4, 1), np.kron(frame[2], np.diag([0, 1, 0, 0]))
    padded_measurements = np.pad(measured, [(24, 24), (0, 0)], constant_values=9)
    actual = model.predict(np.pad(rgb, [(24, 24), (0, 0), (0, 0)]), sparse_depth=padded_measurements)
    assert actual.content_box == (24, 0, 128, 192) and np.isnan(actual.depth[:24]).all()
    assert actual.depth[24:-24] == pytest.approx(model.predict(rgb, sparse_depth=measured).depth, rel=1e-4)


def test_second_pass_keeps_its_resolution(trained_run, frame):
    rgb, depth, measured = frame
    prediction = thirdeye.load(trained_run, size=(64, 96)).predict(rgb, sparse_depth=2 * measured)
    assert prediction.log_depth.shape == (64, 96) and np.abs(prediction.depth / (2 * depth) - 1).mean() < 0.05


@pytest.mark.parametrize("method", ["predict_all", "video"])
def test_each_image_gets_its_points(model, frame, method):
    rgb, depth, measured = frame
    items = [2 * measured, None, 3 * measured]
    predictions = getattr(model, method)([rgb] * 3, sparse_depth=iter(items))
    assert [np.median(prediction.depth / depth) for prediction in predictions] == pytest.approx([2, 1, 3], abs=0.15)


@pytest.mark.parametrize("sparse_depth", [[None], [None] * 3, np.ones(SIZE), SparseDepth([[1, 1, 1]])])
def test_item_count_must_match(model, frame, sparse_depth):
    with pytest.raises(thirdeye.ConfigurationError, match="sparse_depth"):
        list(model.predict_all([frame[0]] * 2, sparse_depth=sparse_depth))


@pytest.mark.parametrize(
    ("sparse_depth", "expected"),
    [
        (np.ones((16, 24)), r"\(16, 24\)"),
        (np.ones(SIZE, np.uint16), "uint16"),
        ("depth.png", "str"),
        ([[1, 2, 3], [1, 2]], "different lengths"),
        (SparseDepth([[1, 2, 3]], std=-1), "-1"),
        (SparseDepth([[1, 2, 3]], std=np.nan), "nan"),
        (SparseDepth([[1, 2, 3]], std=[1, 1]), r"\(2,\)"),
    ],
)
def test_invalid_measurements_raise(sparse_depth, expected):
    with pytest.raises(thirdeye.DataError, match=expected):
        convert_to_points(sparse_depth, SIZE)


@pytest.mark.parametrize("text", ["random", "random:0", "lines:129", "lidar:4", "random:1.5", ""])
def test_invalid_pattern_raises(text):
    with pytest.raises(thirdeye.ConfigurationError, match=repr(text)):
        Pattern.parse(text)


def test_lines_include_horizontal_plane():
    calibration = Calibration(intrinsics=(400, 400, 50, 30), size=(120, 100))
    one, four = (
        Pattern("lines", count).select_pixels(np.ones((120, 100), bool), calibration, None) for count in (1, 4)
    )
    assert one[30].all() and one.sum() == 100
    assert (four.sum(0) == 4).all() and four[30].all()
    assert np.diff(np.flatnonzero(four[:, 50])) == pytest.approx(30, abs=1.5)


def test_eval_scores_each_pattern(cli, trained_run, template):
    command = "eval --run", trained_run, "--cache", template / "photos.zarr", "--out scores"
    few, many = cli.json(*command, "--sparse-depth random:5 --sparse-depth random:100")["protocols"]
    assert (many["sparse_depth"]["pattern"], many["sparse_depth"]["points"]) == ("random:100", 100)
    assert many["abs_rel"] < few["abs_rel"] and many["mae"] < many["sparse_depth"]["scale_shift_fit"]["mae"]
    with Path("scores/scores.csv").open() as file:
        pixel_counts = {(row["sparse_depth"], int(row["pixels"])) for row in csv.DictReader(file)}
    assert pixel_counts == {("random:5", 32 * 48 - 5), ("random:100", 32 * 48 - 100)}
    assert "given random:100" in Path("scores/report.html").read_text()


def test_eval_metrics_match_saved_depth(trained_run, template):
    options = {"out": "scores", "sparse_depth": "random:1", "save_predictions": True}
    result = thirdeye.evaluate(trained_run, template / "photos.zarr", **options)
    row, _, metrics = result.scores[0].frames[0]
    predicted = np.load(result.predictions / f"{row.id}.npy")
    target = np.array(Image.open(template / "photos/test/depth/35.png")) / 1000
    assert metrics["mae"] == pytest.approx(np.abs(predicted - target).mean(), rel=0.01)
    assert metrics["imae"] == pytest.approx(np.abs(1000 / predicted - 1000 / target).mean(), rel=0.01)


@pytest.mark.parametrize(
    ("options", "error_type"),
    [
        ({"sparse_depth": "lidar"}, thirdeye.CacheError),
        ({"sparse_depth": "random:9999"}, thirdeye.CacheError),
        ({"sparse_depth": "random:5", "align": "median"}, thirdeye.ConfigurationError),
    ],
)
def test_eval_rejects_unusable_pattern(trained_run, template, options, error_type):
    with pytest.raises(error_type, match="sparse_depth"):
        thirdeye.evaluate(trained_run, template / "photos.zarr", out="scores", **options)


def test_fitting_writes_finite_weights(trained_run, template, monkeypatch):
    for name in "GLOBAL_STEP_COUNT", "LOCAL_STEP_COUNT", "LOCAL_EXAMPLE_COUNT":
        monkeypatch.setattr(fitting, name, 2)
    with torch.random.fork_rng():
        fitting.fit_weights(Path("weights.safetensors"), str(trained_run), [str(template / "photos.zarr")])
    network = SparseDepthNetwork.load(Path("weights.safetensors"))
    assert all(parameter.isfinite().all() for parameter in network.parameters())
    assert network.attention.pair_head[2].weight.any() and network.gaussian_process.kernel_head[2].weight.any()
