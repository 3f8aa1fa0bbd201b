"""Shuffled read speed and storage size of image, depth and the three geometric cues, compared with other formats."""

import shutil
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
import webdataset
import zarr
from litdata.streaming import Cache as LitWriter
from litdata.streaming import StreamingDataset

from frames import BenchmarkData
from measure import print_heading, print_row
from thirdeye.common.geometry.tensors import resample_maps
from thirdeye.fusion.data.augment import SampleSpec
from thirdeye.fusion.data.loader import prefetch_frames
from thirdeye.pipeline.cache.cache import Cache
from thirdeye.pipeline.cache.reader import Batch, Reader
from thirdeye.specialists.core.cues import get_variance_key

BATCH_SIZE = 8
TIME_LIMIT_CPU_SECONDS = 2.0  # a pass of a slow reader stops after this
Frame = dict[str, np.ndarray]


def collate_batches(frames: Iterable[Frame]) -> Iterator[Batch]:
    """Yield `frames` stacked into batches of BATCH_SIZE."""
    frames = (frame for frame in frames)  # LitData is its own iterator, and restarts at each `iter`
    while batch_frames := list(islice(frames, BATCH_SIZE)):
        keys = [key for key in batch_frames[0] if key != "__key__"]
        yield {key: torch.from_numpy(np.stack([frame[key] for frame in batch_frames])) for key in keys}


def measure_read_cost(batches: Iterable[Batch], *, full_pass: bool) -> float:
    """Return the CPU milliseconds per frame, over all threads, of iterating over `batches`.

    `full_pass` disables the time limit, which would be unfair to a reader that first fills a buffer.
    """
    start_time, frame_count = time.process_time(), 0
    for batch in batches:
        frame_count += len(batch["image"])
        if not full_pass and time.process_time() - start_time > TIME_LIMIT_CPU_SECONDS:
            break
    return 1000 * (time.process_time() - start_time) / frame_count


def save_npz(path: Path, cues: Batch) -> None:
    """Write `cues` to `path` as compressed float16 arrays."""
    np.savez_compressed(path, **{key: maps.half().cpu().numpy() for key, maps in cues.items()})


def write_npz_dataset(data: BenchmarkData, reader: Reader, cache: Cache) -> Path:
    """Write the distinct frames of `data` as PNG files, with the cues that `reader` reads from `cache` as .npz."""
    root = data.write_image_dataset(len(data.source_cache.rows))
    keys = [key for cue in reader.cues for key in (cue, get_variance_key(cue))]
    for index, frame in enumerate(map(reader.load_frame, cache.rows[: len(data.source_cache.rows)])):
        # As is customary, every map is stored at the image's size.
        save_npz(root / f"{index}.npz", {key: resample_maps(frame[key][None], data.size)[0] for key in keys})
    return root


def iterate_npz_frames(root: Path, indices: np.ndarray) -> Iterator[Frame]:
    """Yield the frames at `indices` of the PNG and .npz dataset in `root`."""
    for index in indices:
        frame = {
            "image": cv2.imread(str(root / f"images/{index}.png"), cv2.IMREAD_COLOR_RGB),
            "depth": cv2.imread(str(root / f"depth/{index}.png"), cv2.IMREAD_UNCHANGED),
        }
        with np.load(root / f"{index}.npz") as cues:
            yield frame | dict(cues)


def iterate_zarr_frames(reader: Reader, indices: np.ndarray) -> Iterator[Frame]:
    """Return the frames at `indices` of the layers of `reader`, as zarr-python reads them."""
    arrays = {}
    for storage in reader.image, reader.depth, *reader.cues.values():
        for name in storage.layer.arrays:
            key = storage.layer.name if name == "value" else get_variance_key(storage.layer.name)
            arrays[key] = zarr.open_array(f"{storage.store.location}/{storage.layer.path}/{name}", mode="r")
    return ({key: array[int(index)] for key, array in arrays.items()} for index in indices)


def write_webdataset(directory: Path, frames: list[Frame]) -> Iterable[Frame]:
    """Write `frames` to `directory` as raw bytes, and return a shuffled WebDataset that views them without a copy."""

    def decode_sample(sample: dict[str, bytes]) -> Frame:
        return {key: np.frombuffer(sample[key], array.dtype).reshape(array.shape) for key, array in frames[0].items()}

    directory.mkdir()
    with webdataset.ShardWriter(f"{directory}/%04d.tar", maxcount=64, verbose=0) as writer:
        for index, frame in enumerate(frames):
            writer.write({"__key__": str(index)} | {key: array.tobytes() for key, array in frame.items()})
    shard_paths = sorted(map(str, directory.iterdir()))
    return webdataset.WebDataset(shard_paths, shardshuffle=len(shard_paths)).shuffle(100).map(decode_sample)


def write_litdata(directory: Path, frames: list[Frame]) -> Iterable[Frame]:
    """Write `frames` to `directory`, and return a shuffled LitData dataset of them."""
    directory.mkdir()
    writer = LitWriter(str(directory), chunk_bytes="64MB")
    for index, frame in enumerate(frames):
        writer[index] = frame
    writer.done()
    writer.merge()
    return StreamingDataset(str(directory), shuffle=True)


def compare_readers(data: BenchmarkData, cache: Cache, reader: Reader, npz_root: Path) -> None:
    """Print the cost of reading `cache` with `reader`, and of reading the same frames of `data` in other formats.

    `npz_root` is the result of `write_npz_dataset`.
    """
    frame_count, distinct_count = len(cache.rows), len(data.source_cache.rows)
    quantized = reader.read(cache.rows[:distinct_count])
    frames = [{key: maps[index % distinct_count] for key, maps in quantized.items()} for index in range(frame_count)]
    indices = np.random.default_rng(0).permutation(frame_count)
    batch_specs = [
        [SampleSpec(reader, cache.rows[index]) for index in indices[start : start + BATCH_SIZE]]
        for start in range(0, frame_count, BATCH_SIZE)
    ]
    webdataset_frames = write_webdataset(data.directory / "webdataset", frames)
    litdata_frames = write_litdata(data.directory / "litdata", frames)

    def measure_readers() -> dict[str, float]:
        cache_batches = (batch for _, batch in prefetch_frames(batch_specs, torch.device("cpu")))
        npz_frames, zarr_frames = (
            iterate_npz_frames(npz_root, indices % distinct_count),
            iterate_zarr_frames(reader, indices),
        )
        return {
            "ThirdEye": measure_read_cost(cache_batches, full_pass=True),
            "PNG and .npz": measure_read_cost(collate_batches(npz_frames), full_pass=False),
            "zarr-python": measure_read_cost(collate_batches(zarr_frames), full_pass=False),
            "WebDataset (no checksums)": measure_read_cost(collate_batches(webdataset_frames), full_pass=True),
            "LitData (no checksums)": measure_read_cost(collate_batches(litdata_frames), full_pass=True),
        }

    # The minimum of three interleaved trials, so that each reader finds its files in the page cache.
    trials = [measure_readers() for _ in range(3)]
    best_costs = {label: min(trial[label] for trial in trials) for label in trials[0]}
    print_heading(f"Shuffled reading of {frame_count:,} frames of {data.size_label}")
    for label, milliseconds in best_costs.items():
        print_row(label, milliseconds, "CPU ms/frame", best_costs["ThirdEye"])
    for name in "webdataset", "litdata":
        shutil.rmtree(data.directory / name)


def benchmark_reading(data: BenchmarkData) -> None:
    """Print the read cost at each dataset size of `data`, then the storage size per frame."""
    npz_root = None
    for frame_count in data.frame_counts:
        cache = data.write_cache(frame_count, excluded_cues=("context",))
        reader = Reader(cache, cache.rows)
        npz_root = npz_root or write_npz_dataset(data, reader, cache)
        compare_readers(data, cache, reader, npz_root)
        cache_bytes = sum(cache.store.count_bytes(storage.layer.path) or 0 for storage in cache.layers)
        cache_megabytes = cache_bytes / frame_count / 1e6
        shutil.rmtree(cache.store.location)

    distinct_count = len(data.source_cache.rows)
    npz_bytes = sum(path.stat().st_size for path in npz_root.rglob("*.*"))
    print_heading(f"Size per frame of {data.size_label}")
    print_row("ThirdEye", cache_megabytes, "MB")
    print_row("PNG and .npz", npz_bytes / distinct_count / 1e6, "MB", cache_megabytes)
    for label, path in {"`context`, per view": "cues/context", "ground truth at native size": "truth"}.items():
        print_row(f"additional: {label}", (data.source_cache.store.count_bytes(path) or 0) / distinct_count / 1e6, "MB")
    shutil.rmtree(npz_root)
