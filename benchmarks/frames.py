"""The benchmarks' input: a few distinct frames with their extracted cues, repeated to the size of a dataset."""

from functools import cache, cached_property
from itertools import cycle
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import thirdeye
from thirdeye.pipeline.cache import lock
from thirdeye.pipeline.cache.cache import Cache
from thirdeye.pipeline.cache.shards import group_by_shard
from thirdeye.pipeline.cache.store import Store
from thirdeye.specialists.dinov2 import backbone

SHAPES = {"kitti": ("street", (352, 1216)), "nyu": ("room", (288, 384))}  # scene kind, and (height, width)
DISTINCT_FRAME_COUNT = 9


def use_random_backbone_weights() -> None:
    """Initialize backbones randomly instead of downloading their weights. Timings are unaffected."""

    @cache
    def create_network(spec: backbone.Backbone, device: torch.device, bfloat16: bool) -> torch.nn.Module:
        network = timm.create_model(spec.architecture, dynamic_img_size=True)
        return backbone.prepare_for_inference(network, device, bfloat16)

    backbone._load_network = create_network


class BenchmarkData:
    """Writes the datasets and caches for one frame size.

    Args:
        shape: A key of SHAPES.
        samples: A directory with kitti/ and nyu/, or None to render the frames.
        directory: A temporary directory for the output.
        frame_counts: The dataset sizes to benchmark.
    """

    def __init__(self, shape: str, samples: Path | None, directory: Path, frame_counts: tuple[int, ...]) -> None:
        self.shape, self.samples, self.directory, self.frame_counts = shape, samples, directory, frame_counts
        self.scene_kind, self.size = SHAPES[shape]
        self.size_label = f"{self.size[0]}x{self.size[1]}"

    @cached_property
    def source_cache(self) -> Cache:
        """The distinct frames, extracted with the default preset."""
        path = self.directory / "source.zarr"
        if self.samples:
            thirdeye.extract(self.shape, self.samples / self.shape, path, limit=DISTINCT_FRAME_COUNT, mirror=False)
        else:
            options = {"scenes": DISTINCT_FRAME_COUNT // 3, "kinds": [self.scene_kind], "lidar": self.shape == "kitti"}
            thirdeye.extract("scenes", cache=path, size=self.size, mirror=False, **options)
        source = Cache.open(path)
        source.require_frames(source.layers, source.rows)
        return source

    def write_cache(self, frame_count: int, excluded_cues: tuple[str, ...] = ()) -> Cache:
        """Return a new cache of `frame_count` training frames, without `excluded_cues`.

        The frames are copied from the source cache, since extracting them would take hours.
        """
        source = self.source_cache
        store = Store(self.directory / f"{frame_count}-{'-'.join(excluded_cues)}.zarr")
        cues = {cue: key for cue, key in source.manifest.cues.items() if cue not in excluded_cues}
        source_rows = [source.rows[slot % len(source.rows)] for slot in range(frame_count)]
        rows = [
            row._replace(slot=slot, id=str(slot), split="train", sequence="") for slot, row in enumerate(source_rows)
        ]
        versions = {key: source.manifest.versions[key] for key in cues.values()}
        target = Cache(store, source.manifest, []).derive_snapshot(rows, cues=cues, versions=versions)
        with lock.acquire_write_lock(store):
            target.commit()
            source_layers = [source.image, source.depth, *source.get_cue_layers(cues).values()]
            target_layers = [target.image, target.depth, *target.get_cue_layers(cues).values()]
            for source_layer, target_layer in zip(source_layers, target_layers, strict=True):
                frames = source_layer.read(source.rows)
                for shard, shard_rows in group_by_shard(rows, target.manifest.shard_frames):
                    target_layer.write(shard, shard_rows, [frames[source_rows[row.slot].slot] for row in shard_rows])
        return target

    def write_image_dataset(self, frame_count: int) -> Path:
        """Return the root of a `folder` dataset of `frame_count` PNG frames, with depth in units of 1/256 m."""
        source, root = self.source_cache, self.directory / f"photos-{frame_count}"
        if root.exists():
            return root
        for subdirectory, layer in ("images", source.image), ("depth", source.depth):
            (root / subdirectory).mkdir(parents=True)
            for index in range(frame_count):
                path = root / subdirectory / f"{index}.png"
                if index >= len(source.rows):
                    path.hardlink_to(path.with_stem(str(index % len(source.rows))))
                    continue
                quantized = layer.read([source.rows[index]])[0]["value"]
                if subdirectory == "depth":
                    depth = quantized * source.manifest.dataset.depth_step
                    pixels = (depth * 256).round().clip(0, 65535).astype(np.uint16)
                else:
                    pixels = quantized.transpose(1, 2, 0)
                Image.fromarray(pixels).save(path)
        return root

    def write_kitti_drive(self, frame_count: int) -> Path:
        """Return the root of a KITTI training drive of `frame_count` links to the sample's images, scans and depth."""
        root, drive = self.directory / "drive", "2011_09_26_drive_0001_sync"
        for subdirectory in (
            f"2011_09_26/{drive}/image_02/data",
            f"2011_09_26/{drive}/velodyne_points/data",
            f"data_depth_annotated/train/{drive}/proj_depth/groundtruth/image_02",
        ):
            (root / subdirectory).mkdir(parents=True)
            sample_paths = sorted((self.samples / "kitti" / subdirectory).iterdir())
            for index, path in zip(range(frame_count), cycle(sample_paths)):
                (root / subdirectory / f"{index:010d}{path.suffix}").symlink_to(path.resolve())
        for path in self.samples.glob("kitti/2011_09_26/calib_*.txt"):
            (root / "2011_09_26" / path.name).symlink_to(path.resolve())
        return root
