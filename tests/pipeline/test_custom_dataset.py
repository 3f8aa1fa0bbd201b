import pickle
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import thirdeye
from thirdeye.pipeline.cache import Cache
from thirdeye.pipeline.datasets import registry
from thirdeye.pipeline.datasets.base import DatasetOptions

SOURCE = """
from pathlib import Path

import numpy as np

from thirdeye import CustomDataset, Sample

Path("imported").touch()


class Rooms(CustomDataset):
    max_depth = 10
    depth_size = (16, 24)

    def list_samples(self):
        for path in sorted(self.root.glob("*.png")):
            yield Sample(path, f"{path.stem}.cm", "test" if path.stem == "2" else "train", (40, 41, 23, 15))

    def read_depth(self, sample):
        return np.loadtxt(sample.depth) / 100
"""


@pytest.fixture
def write_reader(monkeypatch):
    """A function that writes rooms.py with `replacements`, for three frames at 1, 2 and 3 m under data/rooms."""
    Path("data/rooms").mkdir(parents=True)
    for index in range(3):
        Image.new("RGB", (48, 32), (80 * index, 0, 0)).save(f"data/rooms/{index}.png")
        np.savetxt(f"data/rooms/{index}.cm", np.full((16, 24), 100 * (index + 1)))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_source(replacements=(), suffix=""):
        source = SOURCE + suffix
        for old, new in dict(replacements).items():
            assert old in source
            source = source.replace(old, new)
        Path("rooms.py").write_text(source)
        sys.modules.pop("rooms", None)

    yield write_source
    sys.modules.pop("rooms", None)


def open_rooms(name="rooms:Rooms"):
    registry.trust_dataset(name)
    return registry.read_dataset(name, DatasetOptions(root=Path("data/rooms").absolute()))


def read_cached_depths():
    cache = Cache.open("store/rooms.zarr")
    return [float(cache.read_ground_truth("depth", row)[0].mean()) for row in cache.list_frames()]


def test_edited_class_is_extracted_again_and_cache_needs_no_code(write_reader):
    write_reader()
    thirdeye.extract("rooms:Rooms", preset="none", size=(32, 48))
    assert read_cached_depths() == pytest.approx([1, 2, 3])
    write_reader({"/ 100": "/ 50"})
    thirdeye.extract("rooms:Rooms")
    write_reader()
    Path("imported").unlink()
    assert read_cached_depths() == pytest.approx([2, 4, 6])
    (row,) = Cache.open("store/rooms.zarr").list_frames("test")
    assert (row.id, tuple(row.intrinsics), row.truth_size) == ("2", (40, 41, 23, 15), (16, 24))
    assert len(thirdeye.CueDataset("store/rooms.zarr", "train")) == 2 and not Path("imported").exists()


def test_untrusted_dataset_is_not_imported(write_reader):
    write_reader()
    with pytest.raises(thirdeye.PluginError, match="trust rooms:Rooms"):
        registry.read_dataset("rooms:Rooms", DatasetOptions(root=Path("data/rooms")))
    assert not Path("imported").exists()


def test_entry_point_gives_a_short_name(write_reader, monkeypatch):
    write_reader()
    monkeypatch.setattr(registry, "entry_points", lambda group: [EntryPoint("lab", "rooms:Rooms", group)])
    dataset, frames = open_rooms("lab")
    assert (dataset.info.name, len(frames)) == ("lab", 3)


def test_worker_constructs_its_own_reader(write_reader):
    method = """
    def read_image(self, sample):
        self.unpicklable = lambda: None
        return np.full((8, 12, 3), int(sample.id), np.uint8)
"""
    write_reader(suffix=method)
    dataset, frames = open_rooms()
    assert dataset.read_image_size(frames[1]) == (8, 12)
    assert (pickle.loads(pickle.dumps(dataset)).read_image(frames[2]) == 2).all()


@pytest.mark.parametrize(
    ("replacements", "pattern"),
    [
        ({"Rooms(CustomDataset)": "Rooms"}, "subclass"),
        ({"max_depth = 10": "max_depth = -1"}, "max_depth"),
        ({"yield Sample": "yield "}, "Sample objects"),
        ({'"train"': '"training"'}, "split"),
        ({"(40, 41, 23, 15)": "(-40, 41, 23, 15)"}, "-40"),
        ({"23, 15)": '23, 15), "same"'}, "more than once: same"),
        ({"23, 15)": '23, 15), "../up"'}, r"\.\./up"),
        ({"23, 15)": '23, 15), sequence="walk"'}, "position"),
        ({"/ 100": "/ missing_name"}, r"Reading 0 .*NameError.*rooms\.py, line 20"),
        ({"np.loadtxt(sample.depth) / 100": "np.ones((16, 24), int)"}, "float metres"),
        ({"depth_size = (16, 24)": ""}, r"depth_size = \(16, 24\)"),
    ],
)
def test_invalid_dataset_raises_plugin_error(write_reader, replacements, pattern):
    write_reader(replacements)
    with pytest.raises(thirdeye.PluginError, match=pattern):
        dataset, frames = open_rooms()
        dataset.read_ground_truth(frames[0], "depth")
