import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from thirdeye.fusion.runs.recipe import Recipe
from thirdeye.fusion.runs.run import BEST_WEIGHTS_FILE, Run
from thirdeye.fusion.studies.arms import build_arms
from thirdeye.pipeline.cache import Cache


def test_each_cue_is_removed_with_and_without_context(cache):
    manifest = Cache.open(cache).manifest
    arms = build_arms(manifest.model_copy(update={"cues": manifest.cues | {"context": ""}}), Recipe(), {}, {})
    assert arms["no-edges"].without == ("edges",)
    assert len(arms["no-cues"].without) == 4
    assert arms["no-context-no-edges"].without == ("context", "edges")
    assert arms["no-context-no-edges"].reference == "no-context"


def test_unknown_arm_error_lists_the_available_arms(cli, cache):
    message = cli.fails("ablate --arm nonexistent --cache", cache)
    assert "--arm" in message and "'nonexistent'" in message and "no-memory" in message


def test_weights_require_a_swap(cli, cache):
    message = cli.fails("ablate --weights edges=edges.pt --cache", cache)
    assert "--weights" in message and "'edges'" in message and "--swap" in message


def test_ablation_resumes_from_the_cache_alone(cli, cache, photos, read_files):
    def read_full_run():
        return {name: content for name, (content, _) in read_files("out/full/seed-0").items()}

    def evaluate_arm(arm, seed=0):
        return cli.json(f"eval --run out/{arm}/seed-{seed}")["abs_rel"]

    shutil.rmtree(photos)
    original_cues = Cache.open(cache).manifest.cues
    command = f"ablate --cache {cache} --steps 2 --out out --swap edges=probes:Watched"
    cli(command, "--arm eta-frozen")
    files_before_resuming = read_full_run()
    result = cli.json(command)
    assert read_full_run() == files_before_resuming
    assert Cache.open(cache).manifest.cues == original_cues

    rows = {row["arm"]: row for row in csv.DictReader(Path(result["table"]).read_text().splitlines())}
    records = {arm: Run(f"out/{arm}/seed-0").read_record() for arm in rows}
    assert len(rows) == 12
    assert not records["no-cues"].cues
    assert records["edges-probes-Watched"].cues["edges"].specialist == "probes:Watched"
    assert list(records["blur-for-layout"].cues) == ["blur", "edges", "normals"]
    frozen_weights, _ = Run("out/eta-frozen/seed-0").load_tensors(BEST_WEIGHTS_FILE)
    assert not any(weight.any() for key, weight in frozen_weights.items() if "eta.weight" in key)

    full_error = evaluate_arm("full")
    assert float(rows["no-cues"]["abs_rel_change"]) == pytest.approx(evaluate_arm("no-cues") - full_error, rel=1e-4)
    assert rows["no-gating"]["differences"] == "model.gating: true → false"
    assert all("no-gating" in Path(result[key]).read_text() for key in ("markdown", "latex", "report"))
    assert Path(result["plot"]).stat().st_size > 10_000

    (full_row,) = cli.json(command, "--arm full --seeds 2")["arms"]
    seed_errors = [full_error, evaluate_arm("full", seed=1)]
    assert full_row["abs_rel"] == pytest.approx(np.mean(seed_errors))
    assert full_row["abs_rel_seed_deviation"] == pytest.approx(np.std(seed_errors, ddof=1))
