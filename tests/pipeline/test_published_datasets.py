"""KITTI 2015, DDAD, MegaDepth and TartanAir."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import thirdeye
from thirdeye.common.errors import DataError
from thirdeye.common.geometry.images import resize_depth
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.datasets.registry import read_dataset

FAST_OPTIONS = "--preset classical --size 32x48"


def save_image(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def make_noise_image(seed, height, width):
    return np.random.default_rng(seed).integers(0, 255, (height, width, 3), np.uint8)


def read_ground_truth(name):
    return thirdeye.open_cache(f"store/{name}.zarr")["truth/depth"]["value"].values


def write_predictions(name, transform):
    """Write `transform` of each frame's ground truth to p/ID.npy, and return the command that scores them."""
    tree = thirdeye.open_cache(f"store/{name}.zarr")
    for frame_id, metres, (height, width) in zip(
        tree["id"].values, read_ground_truth(name), tree["truth_size"].values, strict=True
    ):
        Path("p", frame_id).parent.mkdir(parents=True, exist_ok=True)
        np.save(f"p/{frame_id}.npy", transform(np.nan_to_num(metres[:height, :width], nan=1)))
    return f"eval --predictions p --cache store/{name}.zarr"


def test_kitti2015_prefers_calibration_to_nominal_values(cli):
    disparity = np.zeros((370, 1226), np.uint16)
    disparity[200, 600], disparity[100, 600] = 20 * 256, 2 * 256
    save_image("data/kitti2015/training/disp_occ_0/000007_10.png", disparity)
    for name in "000007_10", "000007_11":
        save_image(f"data/kitti2015/training/image_2/{name}.png", np.zeros((370, 1226, 3), np.uint8))
    assert "nominal focal length" in cli("extract --dataset kitti2015", FAST_OPTIONS).stderr
    assert read_ground_truth("kitti2015")[:, 200, 600] == pytest.approx([707.0912 * 0.54 / 20], abs=1e-3)

    (directory := Path("data/kitti2015/training/calib_cam_to_cam")).mkdir()
    lines = "P_rect_02: 700 0 600 50 0 700 180 0 0 0 1 0\r\nP_rect_03: 700 0 600 -300 0 700 180 0 0 0 1 0\r\n"
    (directory / "000007.txt").write_text(lines, "utf-8-sig")
    assert "nominal" not in cli("extract --dataset kitti2015").stderr
    assert read_ground_truth("kitti2015")[0, [200, 100], 600] == pytest.approx([17.5, 175])
    # Ground truth beyond 80 m counts, although the prediction is clamped there.
    result = cli.json(write_predictions("kitti2015", lambda metres: metres))
    assert (result["frames"], result["split_frames"]) == (1, 200)
    assert result["abs_rel"] == pytest.approx(95 / 175 / 2)


def write_ddad(splits):
    """The lidar is a metre ahead of the world's origin. Camera 01 looks along x from there, and 05 along -x."""
    root = Path("data/ddad")
    quaternions = {"CAMERA_01": (0.5, -0.5, 0.5, -0.5), "CAMERA_05": (0.5, -0.5, -0.5, 0.5)}
    for seed, scene in enumerate({scene for scenes in splits.values() for scene in scenes}):
        pose = {"rotation": {"qw": 1}, "translation": {"x": 1}}
        data = [{"key": "l", "id": {"name": "lidar"}, "datum": {"point_cloud": {"filename": "l.npz", "pose": pose}}}]
        for number, (name, quaternion) in enumerate(quaternions.items()):
            save_image(root / scene / f"rgb/{name}/0.png", make_noise_image([seed, number], 40, 60))
            pose = {"rotation": dict(zip(("qw", "qx", "qy", "qz"), quaternion, strict=True))}
            image = {"filename": f"rgb/{name}/0.png", "pose": pose}
            data.append({"key": name, "id": {"name": name}, "datum": {"image": image}})
        np.savez(root / scene / "l.npz", data=np.array([[9, 1.18, -0.5, 0], [19, 2.36, -1, 0], [-6, 0, 0, 0]]))
        samples = [{"calibration_key": "c", "datum_keys": ["l", *quaternions]}]
        (root / scene / "scene.json").write_text(json.dumps({"data": data, "samples": samples}))
        (root / scene / "calibration").mkdir(exist_ok=True)
        calibration = {"names": list(quaternions), "intrinsics": [{"fx": 50, "fy": 50, "cx": 30, "cy": 20}] * 2}
        (root / scene / "calibration/c.json").write_text(json.dumps(calibration))
    index = {key: {"filenames": [f"{scene}/scene.json" for scene in scenes]} for key, scenes in splits.items()}
    (root / "ddad.json").write_text(json.dumps({"scene_splits": index}))


def test_ddad_projects_through_each_sensor_pose(cli):
    write_ddad({"0": ["a", "b"], "1": ["b"]})
    assert cli.json("extract --dataset ddad", FAST_OPTIONS)["splits"] == {"train": 2, "test": 2}
    front, back = read_ground_truth("ddad")[:2]
    # Column 30 - 50 * 1.18 / 10 = 24.1 and row 22.5, truncated. The last point on that ray is kept.
    assert np.argwhere(front > 0).tolist() == [[22, 24]] and front[22, 24] == pytest.approx(20)
    assert np.argwhere(back > 0).tolist() == [[20, 30]] and back[20, 30] == pytest.approx(5)
    scores = cli.json(write_predictions("ddad", lambda metres: 1.5 * metres))["protocols"]
    assert [(score["protocol"], score["frames"], score["abs_rel"]) for score in scores] == [
        ("ddad", 1, 0.5),
        ("ddad-all", 2, 0.5),
    ]


def test_ddad_scene_in_both_splits_prevents_training(cli):
    write_ddad({"0": ["a", "b"], "1": ["b"]})
    cli("extract --dataset ddad", FAST_OPTIONS)
    assert "both train and test: 2 frames (b/rgb/CAMERA_01/0" in cli.fails("train --cache store/ddad.zarr")

    Path("data/ddad/ddad.json").write_text(Path("data/ddad/ddad.json").read_text().replace(', "b/scene.json"', ""))
    cli("extract --dataset ddad")
    assert cli.json("train --cache store/ddad.zarr --steps 1")["frames"] == 2


def test_ddad_truncated_point_cloud_is_reported(cli):
    write_ddad({"0": ["a"]})
    Path("data/ddad/a/l.npz").write_bytes(b"PK\x03\x04 truncated")
    assert "l.npz as a point cloud" in cli.fails("extract --dataset ddad", FAST_OPTIONS)


def test_ddad_invalid_scene_file_raises():
    write_ddad({"0": ["a"]})
    Path("data/ddad/a/scene.json").write_text("{}")
    with pytest.raises(DataError, match=r"scene\.json"):
        read_dataset("ddad", DatasetOptions(root="data/ddad"))


def test_ddad_counts_missing_images():
    write_ddad({"0": ["a"]})
    Path("data/ddad/a/rgb/CAMERA_05/0.png").unlink()
    counts = read_dataset("ddad", DatasetOptions(root="data/ddad"))[0].counts
    assert (counts.listed, counts.excluded) == (2, {"image file is missing": 1})


def write_megadepth(scale=1):
    ramp = scale * np.linspace(1.01, 3, 30 * 40, dtype=np.float32).reshape(30, 40)
    labels = np.resize(np.float32([-1, 0, 2]), (30, 40))
    depth_maps = {"0000/a": ramp, "0001/b": 50 * ramp, "0001/c": ramp.T, "0001/d": labels, "0001/e": labels + 1}
    for seed, (name, depth) in enumerate(depth_maps.items()):
        model = Path("data/megadepth/phoenix/MegaDepth_v1", name[:4], "dense0")
        save_image(model / f"imgs/{name[5:]}.JPG", make_noise_image(seed, *depth.shape))
        (model / "depths").mkdir(exist_ok=True)
        with h5py.File(model / f"depths/{name[5:]}.h5", "w") as file:
            file["depth"] = depth


def test_megadepth_is_scored_without_ordinal_maps_or_metric_scale(cli):
    write_megadepth()
    assert [frame_id[-1] for frame_id in cli.json("extract --dataset megadepth", FAST_OPTIONS)["ordinal"]] == ["d", "e"]
    command = write_predictions("megadepth", lambda depth: 7 * depth)
    result = cli.json(command)
    assert result["alignment"] == "median" and result["abs_rel"] < 1e-6
    assert "no metric scale" in cli.fails(command, "--align none")


@pytest.mark.slow
def test_megadepth_training_is_scale_invariant(cli, cache):
    write_megadepth()
    cli("extract --dataset megadepth", FAST_OPTIONS)

    def train_mixed_and_score(run):
        assert cli.json("train --cache", cache, "--cache store/megadepth.zarr --steps 20 --run", run)["frames"] == 32
        return cli.json("eval --run", run)["abs_rel"]

    cli("train --cache store/megadepth.zarr --steps 2 --run alone")
    assert cli.json("eval --run alone --cache", cache)["alignment"] == "median"
    assert not thirdeye.load("alone").predict(make_noise_image(0, 32, 48)).metric
    unscaled_abs_rel = train_mixed_and_score("a")
    write_megadepth(1000)
    cli("extract --dataset megadepth")
    assert train_mixed_and_score("b") == pytest.approx(unscaled_abs_rel, rel=0.05)


def test_tartanair_decodes_both_versions_and_masks_the_sky(cli):
    save_image("data/tartanair/a/Easy/P000/image_left/000000_left.png", make_noise_image(0, 480, 640))
    (directory := Path("data/tartanair/a/Easy/P000/depth_left")).mkdir()
    np.save(directory / "000000_left_depth.npy", np.resize(np.float32([4, 65504]), (480, 640)))
    save_image("data/tartanair/b/Data_easy/P001/image_lcam_front/000003_lcam_front.png", make_noise_image(1, 640, 640))
    packed = np.resize(np.uint8([32, 0, 0, 65]), (640, 640, 4))
    save_image("data/tartanair/b/Data_easy/P001/depth_lcam_front/000003_lcam_front_depth.png", packed)
    assert cli.json("extract --dataset tartanair", FAST_OPTIONS)["splits"] == {"train": 1, "test": 1}
    np.testing.assert_allclose(read_ground_truth("tartanair")[:, 0, :2], [[10, 10], [4, np.nan]])


@pytest.mark.parametrize("seed", range(5))
def test_sparse_downsampling_keeps_isolated_points(seed):
    generator = np.random.default_rng(seed)
    small = generator.integers(1, 99, (8, 9)) * (generator.random((8, 9)) < 0.3)
    large, (rows, columns) = np.zeros((32, 36), int), np.indices(small.shape)
    row_offsets, column_offsets = generator.integers(4, size=(2, *rows.shape))
    large[4 * rows + row_offsets, 4 * columns + column_offsets] = small
    assert np.array_equal(resize_depth(large, large.shape, (0, 0, 32, 36), small.shape, sparse=True), small)


@pytest.mark.parametrize(
    ("dataset", "directory", "protocol", "frame_count", "median_range"),
    [
        ("kitti2015", "kitti2015", "kitti2015", 1, (5, 30)),
        ("ddad", "ddad", "ddad", 3, (5, 60)),
        ("megadepth", "megadepth", "megadepth", 1, (0, np.inf)),
        ("tartanair", "tartanair_v1", "tartanair-full", 2, (0.38, 0.39)),
        ("tartanair", "tartanair_v2", "tartanair-full", 2, (1, 60)),
    ],
)
@pytest.mark.slow
def test_real_samples_are_scored_as_transfer(
    cli, samples, trained_run, dataset, directory, protocol, frame_count, median_range
):
    is_square = directory == "tartanair_v2"  # `eval` requires the size that `predict` would select
    cli(
        "extract --dataset",
        dataset,
        "--root",
        samples / directory,
        FAST_OPTIONS.replace("32x48", "32x32") if is_square else FAST_OPTIONS,
    )
    assert median_range[0] < np.nanmedian(read_ground_truth(dataset)) < median_range[1]
    result = cli.json("eval --out o --run", trained_run, f"--cache store/{dataset}.zarr")
    assert (result["protocol"], result["frames"]) == (protocol, frame_count)
    assert result["notes"][0] == f"This is transfer from folder to {dataset}."
