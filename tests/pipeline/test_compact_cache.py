"""A compact cache stores the same cues with coarser quantization, in fewer bytes."""

import numpy as np
import pytest
import torch

import thirdeye
from thirdeye.pipeline.cache.layers import ArraySpec


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_coarse_quantization_preserves_zero_and_bounds_error(convert):
    spec = ArraySpec((1,), "uint8", 16 / 254, -8, quantization_step=4)
    values = np.random.default_rng(0).uniform(-7.8, 7.8, 999)
    decoded = np.asarray(spec.encode(convert(np.append(values, 0)))) * spec.scale + spec.offset
    assert np.abs(decoded[:-1] - values).max() <= 2 * spec.scale
    assert decoded[-1] == pytest.approx(0)
    assert len(np.unique(decoded)) <= 64


def test_large_dataset_gets_compact_cache(cli, monkeypatch):
    extract = "extract --dataset scenes --scenes 2 --size 48x64 --preset classical --cache"
    cli(f"{extract} plain.zarr")
    monkeypatch.setattr("thirdeye.pipeline.extraction.extract.LARGE_DATASET_FRAMES", 6)
    cli(f"{extract} compact.zarr")
    plain, compact = (cli.json(f"cache info {name}.zarr") for name in ("plain", "compact"))
    assert compact["compact"] and not plain["compact"]
    assert sum(cue["bytes"] for cue in compact["cues"]) < 0.8 * sum(cue["bytes"] for cue in plain["cues"])
    plain_item, compact_item = (thirdeye.CueDataset(f"{name}.zarr", "train")[0] for name in ("plain", "compact"))
    assert torch.equal(plain_item["image"], compact_item["image"])
    assert torch.equal(plain_item["normals"], compact_item["normals"])
    assert 0 < (plain_item["edges"] - compact_item["edges"]).abs().max() < 4 / 254
    cli("cache verify compact.zarr")
    assert "is compact, which conflicts with --no-compact" in cli.fails(f"{extract} compact.zarr --no-compact")
