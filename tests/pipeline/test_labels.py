"""The selection of labels, and their life in a cache."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import thirdeye
from thirdeye.common.errors import ConfigurationError, DataError
from thirdeye.fusion.data.training_set import open_training_set
from thirdeye.fusion.evaluation.protocols import select_protocols
from thirdeye.pipeline.cache import Cache
from thirdeye.pipeline.cache.maintenance import verify_cache
from thirdeye.pipeline.cache.store import ARTIFACTS_KEY, Store
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.extraction.config import resolve_dataset_options
from thirdeye.pipeline.extraction.dataset_loading import survey_dataset
from thirdeye.pipeline.labels.base import ArtifactStore
from thirdeye.pipeline.labels.stereo.labeller import StereoLabeller

from .stereo_scenes import BASELINE, CAMERA, RECTIFIED_OPTIONS, write_pairs

SENSOR_SCALE = 2  # the sensor's depth is wrong by this factor, which tells it apart from the labels


def extract(**options):
    return thirdeye.extract("recording", "rec", "rec.zarr", preset="none", size=(60, 80), **options)


def read_depth_ratio(true_depth):
    return np.nanmedian(thirdeye.open_cache("rec.zarr")["depth"]["value"].values / true_depth[::2, ::2])


def list_protocol_names(requested=None):
    cache = Cache.open("rec.zarr")
    return [protocol.name for protocol in select_protocols(cache, cache.list_frames(), "train", requested)]


@pytest.fixture(scope="module")
def labelled_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels")
    true_depth = write_pairs(3, directory / "rec", SENSOR_SCALE)
    options = RECTIFIED_OPTIONS | {"preset": "none", "size": (60, 80), "depth_scale": 1000}
    thirdeye.extract("recording", directory / "rec", directory / "rec.zarr", **options)
    return directory, true_depth


@pytest.fixture
def true_depth(labelled_template):
    """The true depth of the three pairs in rec/, whose stereo labels are in rec.zarr."""
    directory, depth = labelled_template
    shutil.copytree(directory, ".", dirs_exist_ok=True)
    return depth


@pytest.fixture
def labelled_ids(monkeypatch):
    """The frames whose labels are computed during the test."""
    frame_ids, compute_label = [], StereoLabeller.compute_label
    monkeypatch.setattr(
        StereoLabeller, "compute_label", lambda self, frame: frame_ids.append(frame.id) or compute_label(self, frame)
    )
    return frame_ids


def test_training_reads_no_sensor_depth(true_depth):
    shutil.rmtree("rec.zarr/truth/depth")
    training_set = open_training_set(Cache.open("rec.zarr"), {})
    sample = training_set.reader.load_frame(training_set.train[0])
    depth, deviation, valid = (sample[key][0].numpy() for key in ("depth", "depth_log_variance", "valid"))
    assert valid.mean() > 0.6 and np.median((depth / true_depth[::2, ::2])[valid]) == pytest.approx(1, abs=0.02)
    # Half a square pixel of variance, at a disparity of 140 * 0.25 / 1.6 pixels.
    assert np.exp(deviation[36, 55] / 2) == pytest.approx(0.5**0.5 / 21.9, rel=0.1)


def test_scoring_prefers_sensor_depth(true_depth):
    assert list_protocol_names() == ["recording-full"]
    assert list_protocol_names("recording-stereo") == ["recording-stereo"]


def test_second_camera_without_depth_selects_stereo():
    write_pairs(1)
    rig = {"K1": CAMERA.matrix.tolist(), "K2": CAMERA.matrix.tolist(), "R": [0, 0, 0], "T": [-1000 * BASELINE, 0, 0]}
    Path("rec/stereo.json").write_text(json.dumps(rig))
    assert survey_dataset("recording", {"root": "rec"}, "rec.zarr").labels == "stereo"
    with pytest.raises(DataError, match=r"baseline of 250.*`stereo_baseline`"):
        extract()
    result = extract(stereo_baseline=BASELINE)
    assert result.labels == "stereo" and result.labelled_fraction > 0.6
    assert list_protocol_names() == ["recording-stereo"]


def test_sensor_depth_is_the_default():
    write_pairs(1, sensor_scale=1)
    assert survey_dataset("recording", {"root": "rec", "depth_scale": 1000}, "rec.zarr").labels == "sensor"


def test_switching_labels_recomputes_none(true_depth, labelled_ids):
    assert not extract(labels="sensor").missing
    assert read_depth_ratio(true_depth) == pytest.approx(SENSOR_SCALE, rel=0.02)
    assert not Path("rec.zarr/depth/log_variance").exists()
    extract(stereo_baseline=BASELINE)
    assert read_depth_ratio(true_depth) == pytest.approx(1, rel=0.02) and labelled_ids == []


def test_only_stale_labels_are_computed(true_depth, labelled_ids):
    assert extract().estimate.frames == 0
    with open("rec/right/01.png", "ab") as file:
        file.write(b"\0")
    extract()
    assert labelled_ids == ["left/01"]


def test_new_baseline_rescales_the_labels(true_depth):
    extract(stereo_baseline=3 * BASELINE)
    assert read_depth_ratio(true_depth) == pytest.approx(3, rel=0.02)


def test_swapped_cameras_create_no_cache():
    write_pairs(1)
    for source, target in ("left", "other"), ("right", "left"), ("other", "right"):
        Path("rec", source).rename(Path("rec", target))
    with pytest.raises(DataError, match=r"swapped.*left/00\.png"):
        extract(**RECTIFIED_OPTIONS)
    assert Store("rec.zarr").is_unused()


def test_calibration_of_another_size_fails_before_extraction():
    write_pairs(2)
    camera = CAMERA.resize_to((120, 200))
    with pytest.raises(DataError, match="120x200"):
        extract(camera=camera, stereo_baseline=BASELINE, skip_bad=True)


def test_baseline_needs_a_focal_length():
    write_pairs(1)
    with pytest.raises(ConfigurationError, match="`intrinsics`"):
        extract(stereo_baseline=BASELINE, dry_run=True)


def test_option_of_other_labels_is_rejected():
    with pytest.raises(ConfigurationError, match=r"`camera_height=1\.5`"):
        resolve_dataset_options({"labels": "stereo", "camera_height": 1.5}, "recording", DatasetOptions())


def test_every_dataset_accepts_sensor_labels():
    assert resolve_dataset_options({"labels": "sensor"}, "nyu", DatasetOptions()).labels is None


def test_new_labels_clear_the_stored_options_of_others():
    cached_options = DatasetOptions(labels="stereo", stereo_baseline=0.1)
    options = resolve_dataset_options({"poses": "/odom"}, "recording", cached_options)
    assert (options.labels, options.poses, options.stereo_baseline) == ("sfm", "/odom", None)


def test_format_3_verifies_and_decodes_unchanged(read_arrays):
    """The fixture holds two pairs with sensor depth and stereo labels. Never regenerate it."""
    shutil.copytree(Path(__file__).parents[1] / "format_3", ".", dirs_exist_ok=True)
    expected, arrays = json.loads(Path("expected.json").read_text())["means"], read_arrays("stereo.zarr")
    assert {key: np.nanmean(arrays[key], dtype=float) for key in expected} == pytest.approx(expected)
    result = verify_cache("stereo.zarr")
    assert (result.frames, result.damaged, result.lacking) == (2, {}, {})
    assert Cache.open("stereo.zarr").manifest.dataset.labels == "stereo"


def test_damaged_artifact_counts_as_missing():
    artifacts = ArtifactStore(Store("rec.zarr"), "sfm")
    artifacts.write("key", b"two\nlines")
    assert artifacts.read("key") == b"two\nlines" and Store("rec.zarr").is_unused()
    path = Path("rec.zarr", ARTIFACTS_KEY, "sfm/key")
    path.write_bytes(path.read_bytes()[:-1])
    assert artifacts.read("key") is None
