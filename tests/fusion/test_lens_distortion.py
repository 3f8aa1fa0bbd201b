"""A tilted plane imaged with distortion and an off-center principal point. Intensity encodes depth."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import thirdeye

SIZE, INTRINSICS, NORMAL = (96, 128), (100, 104, 70, 42), np.array([0.1, -0.07, 0.4])  # NORMAL @ point is 1
DISTORTION_BY_MODEL = {"plumb_bob": [-0.18, 0, 0, 0], "equidistant": [0.05, 0, 0, 0]}


def compute_rays(size, intrinsics, model=None):
    """Unproject each pixel by interpolating the tabulated distortion formula, independently of OpenCV."""
    rows, columns = np.indices(size)
    x, y = (columns - intrinsics[2]) / intrinsics[0], (rows - intrinsics[3]) / intrinsics[1]
    radius, distorted_radius = np.linspace(0, 1.3, 2000), np.hypot(x, y) + 1e-9
    projected_radius = np.arctan(radius) if model == "equidistant" else radius
    scale = 1
    if model:
        k1 = DISTORTION_BY_MODEL[model][0]
        tabulated_radius = projected_radius * (1 + k1 * projected_radius**2)
        scale = np.interp(distorted_radius, tabulated_radius, radius) / distorted_radius
    return np.dstack([x * scale, y * scale, np.ones(size)])


@pytest.fixture(params=DISTORTION_BY_MODEL)
def plane_depth(request):
    """Write a recording of the plane, and return its depth in the distorted image."""
    depth = 1 / (compute_rays(SIZE, INTRINSICS, request.param) @ NORMAL)
    for directory, pixels in ("rgb", np.rint(40 * depth).astype("u1")), ("depth", np.rint(1000 * depth).astype("u2")):
        Path("r", directory).mkdir(parents=True)
        Image.fromarray(pixels).save(f"r/{directory}/0.png")
    camera = {"intrinsics": INTRINSICS, "resolution": SIZE[::-1], "D": DISTORTION_BY_MODEL[request.param]}
    Path("r/camera.json").write_text(json.dumps(camera | {"distortion_model": request.param}))
    return depth


def test_cache_is_undistorted_and_run_stores_calibration(cli, plane_depth):
    cli("extract --dataset recording --root r --preset classical")
    frame = {key: value.numpy() for key, value in thirdeye.CueDataset("store/r.zarr", "train")[0].items()}
    valid, depth = frame["valid"][0], frame["depth"][0]
    expected = 1 / (compute_rays(depth.shape, frame["intrinsics"]) @ NORMAL)
    assert valid.mean() > 0.7 and depth[valid] == pytest.approx(expected[valid], rel=0.01)
    assert frame["image"][0][valid] * 255 / 40 == pytest.approx(expected[valid], rel=0.02)

    cli("train --cache store/r.zarr --steps 2")
    cli("predict r/rgb/0.png --run runs/r --out stored --format npy,ply,png16,color,uncertainty")
    cli("predict r/rgb/0.png --run runs/r --out explicit --camera r/camera.json")
    assert np.array_equal(np.load("stored/0.npy"), np.load("explicit/0.npy"))
    assert any(json.loads(Path("stored/0.depth.json").read_text())["distortion"])
    letterboxed = np.pad(np.array(Image.open("r/rgb/0.png"))[8:-8], [(8, 8), (0, 0)])
    assert thirdeye.load("runs/r").predict(letterboxed).content_box == (0, 0, *SIZE)  # as in training


def test_predicted_points_lie_on_plane(trained_run, plane_depth, monkeypatch):
    model = thirdeye.load(trained_run, camera="r/camera.json")
    forward = model.end_to_end.network.forward
    depth_factor = model.preprocessor.select_geometry(SIZE, None)[0].depth_factor

    def read_depth_from_brightness(batch):
        return forward(batch)._replace(log_depth=(batch["image"][:, :1] * 255 / 40 / depth_factor).log())

    monkeypatch.setattr(model.end_to_end.network, "forward", read_depth_from_brightness)
    prediction, interior = model.predict("r/rgb/0.png"), np.s_[3:-3, 3:-3]
    assert prediction.depth[interior] == pytest.approx(plane_depth[interior], rel=0.02)
    assert prediction.points()[interior] @ NORMAL == pytest.approx(1, abs=0.02)


def test_rejects_focal_with_intrinsics(cli, trained_run, photos):
    assert "mutually exclusive" in cli.fails(
        "predict photos --out o --focal 40 --intrinsics 40,40,24,16 --run", trained_run
    )
