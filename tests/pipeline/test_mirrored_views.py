"""The mirrored views that a cache stores for cues that are not flip-equivariant."""

import json
from pathlib import Path

import torch

from thirdeye.fusion.data.augment import SampleSpec
from thirdeye.fusion.data.loader import load_batches
from thirdeye.pipeline.cache.cache import Cache
from thirdeye.pipeline.cache.reader import Reader

EXTRACT = "extract --dataset folder --root photos --specialist ramp=probes:Ramp"


def list_mirrored_views(cli, cache):
    cues = cli.json("cache info", cache)["cues"]
    return [(cue["name"], cue["frames"], cue["current"]) for cue in cues if cue["view"] == "mirror"]


def test_mirrored_crop_reads_mirrored_view(cli, cache):
    assert cli.json(EXTRACT)["computed"]["ramp"] == 40
    assert list_mirrored_views(cli, cache) == [("ramp", 30, True)]
    opened_cache = Cache.open(cache)
    reader = Reader(opened_cache, opened_cache.rows, mirrored=opened_cache.manifest.mirrored)
    plan = [[SampleSpec(reader, opened_cache.rows[3], (4, 8, 16, 24), mirror) for mirror in (False, True)]]
    (batch,) = load_batches(plan, torch.device("cpu"))
    assert torch.equal(batch["image"][1], batch["image"][0].flip(2))
    # Columns 8 to 31 of 48 are columns 16 to 39 of the mirrored image.
    ramps = torch.stack([torch.arange(8, 32), torch.arange(16, 40)])[:, None, None] / 47
    torch.testing.assert_close(batch["ramp"], batch["image"][:, :1] + ramps, atol=0.004, rtol=0)
    torch.testing.assert_close(batch["ramp_log_variance"], batch["ramp"] - 4, atol=0.04, rtol=0)


def test_mirrored_view_lifecycle(cli, cache):
    cli(EXTRACT, "--no-mirror")
    cli(EXTRACT)
    assert list_mirrored_views(cli, cache) == []
    cli("train --steps 1 --run flipped --cache", cache)
    assert cli.json(EXTRACT, "--mirror")["computed"]["ramp"] == 30
    assert "other cues" in cli.fails("train --steps 1 --run flipped --cache", cache)
    cli("train --steps 2 --run mirrored --cache", cache)
    fingerprint = json.loads(Path("mirrored/run.json").read_text())["mirrored"]["ramp"]
    (cache / f"cues/ramp/{fingerprint}/value/c/0/0/0/0").unlink()
    assert "'ramp (mirrored)' is damaged" in cli.fails("train --steps 2 --cache", cache)
    assert "ramp (mirrored) is damaged" in cli.fails("cache verify", cache)
    assert cli.json(EXTRACT)["computed"]["ramp"] == 16
    assert "Nothing to prune" in cli("cache prune", cache).stdout
    cli(EXTRACT, "--no-mirror")
    assert list_mirrored_views(cli, cache) == [("ramp", 30, False)] and fingerprint in cli("cache prune", cache).stdout
    assert not (cache / f"cues/ramp/{fingerprint}/zarr.json").exists()  # a finished run is scored without it
    cli("cache verify", cache)
    cli("eval --run mirrored")
