"""The shard reader and writer, checked against zarr-python and tensorstore."""

from contextlib import suppress

import numpy as np
import pytest
import tensorstore as ts
import zarr
from PIL import Image

import thirdeye
from thirdeye.common.errors import CacheError
from thirdeye.pipeline.cache import Cache
from thirdeye.pipeline.cache.store import Store

EXTRACT = "extract --dataset folder --root custom --preset classical --depth-scale 1000"


@pytest.mark.parametrize("seed", range(6))
def test_reader_matches_zarr(cli, write_frame, seed):
    """The second extraction adds larger ground truth, which spans several chunks."""
    generator = np.random.default_rng(seed)
    size = generator.integers(16, 40, 2)
    for factor in 1, 2.6:
        for index in range(generator.integers(1, 20)):
            write_frame("custom", f"{factor}-{index}", index, size=tuple((factor * size).round().astype(int)))
        cli(EXTRACT, "--size {}x{}".format(*size + seed))
    Image.new("RGB", tuple(size[::-1])).save("custom/images/1-0.png")
    cli(EXTRACT)
    cache = Cache.open("store/custom.zarr")
    rows = [cache.rows[index] for index in generator.permutation(len(cache.rows))]
    for storage in cache.layers:
        for name in storage.layer.arrays:
            reference = zarr.open_array(f"store/custom.zarr/{storage.layer.path}/{name}", mode="r")[...]
            for row, quantized in zip(rows, storage.read(rows), strict=True):
                height, width = storage.layer.get_frame_size(row)
                assert np.array_equal(quantized[name], reference[row.slot, ..., :height, :width])


@pytest.mark.parametrize("compact", [False, True])
def test_tensorstore_reads_incrementally_written_shard(template, compact):
    source = Cache.open(template / "photos.zarr")
    target = Cache(Store("copy.zarr"), source.manifest.model_copy(update={"compact": compact}), source.rows)
    for source_layer, target_layer in zip(source.layers, target.layers, strict=True):
        rows = source.rows[2:9]
        frames = source_layer.read(rows)
        target_layer.write_metadata()
        target_layer.write(0, rows[:3], frames[:3])
        target_layer.write(0, rows[3:], frames[3:])
        for name in target_layer.arrays:
            spec = {"driver": "zarr3", "kvstore": f"file://{target.store.location}/{target_layer.layer.path}/{name}/"}
            np.testing.assert_equal(ts.open(spec).result()[2:9].read().result(), [frame[name] for frame in frames])


def test_any_corrupt_byte_is_detected(cache):
    opened_cache, path, generator = Cache.open(cache), cache / "depth/value/c/0/0/0", np.random.default_rng(0)
    rows, original_content = opened_cache.rows[:16], path.read_bytes()
    expected, first_length = opened_cache.depth.read(rows), int.from_bytes(original_content[-252:-244], "little")
    for offset in [*range(40), first_length - 1, *generator.integers(len(original_content), size=150)]:
        content = bytearray(original_content)
        content[offset] ^= generator.integers(1, 256)
        path.write_bytes(content)
        opened_cache.depth.clear_indexes()
        assert opened_cache.depth.find_corrupt_frames(rows)
        with suppress(CacheError):
            np.testing.assert_equal(opened_cache.depth.read(rows), expected)


def test_reader_reloads_index_after_shard_rewrite(cli, cache):
    dataset = thirdeye.CueDataset(cache)
    expected = dataset[5]["image"]
    Image.new("RGB", (48, 32)).save("photos/train/images/00.png")
    cli("extract --dataset folder --root photos")
    assert (dataset[5]["image"] == expected).all()
