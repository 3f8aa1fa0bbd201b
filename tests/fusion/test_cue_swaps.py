import json
import shutil
from pathlib import Path

import pytest
import torch

import thirdeye
from thirdeye import EDGES, INVERSE_PRIOR, METRIC_PRIOR, NORMALS, Cue
from thirdeye.common.errors import CacheError, RunError
from thirdeye.fusion.evaluation import recalibration
from thirdeye.fusion.evaluation.predictors import RunPredictor
from thirdeye.fusion.runs.cue_swaps import find_cue_swaps
from thirdeye.fusion.runs.run import Run
from thirdeye.pipeline.cache import Cache, CueVersion

RESCALED = "swapped_specialists:RescaledEdges"
CPU = torch.device("cpu")


@pytest.fixture
def swapped_cache(cache):
    thirdeye.extract("folder", "photos", specialists={"edges": RESCALED})
    return cache


def get_cue_input(network, name):
    return network.cues[f"{name}_cue"]


def build_version(cue, specialist="a", **identity):
    return CueVersion(cue=cue, specialist=specialist, revision="1", identity=identity)


def test_recalibration_restores_the_score_of_rescaled_edges(cli, trained_run, swapped_cache, read_files):
    stored_files = read_files(trained_run)
    arguments = "eval --run", trained_run, "--cache", swapped_cache
    original, swapped = cli.json(*arguments, "--out a"), cli.json(*arguments, "--out b --current-cues")
    assert swapped["abs_rel"] == pytest.approx(original["abs_rel"], rel=2e-3)
    assert original["swaps"] == {} and swapped["swaps"].keys() == {"edges"}
    swap = swapped["swaps"]["edges"]
    assert (swap["trained_specialist"], swap["current_specialist"]) == ("classical", RESCALED)
    assert swap["note"] in swapped["notes"] and swap["note"] in Path("b/report.html").read_text()
    assert read_files(trained_run) == stored_files


@pytest.mark.parametrize(("scored_split", "expected_split"), [("test", "train"), ("val", "train"), ("train", "val")])
def test_recalibration_uses_no_scored_frame(trained_run, swapped_cache, monkeypatch, scored_split, expected_split):
    calibration_rows = []
    monkeypatch.setattr(recalibration, "calibrate_gates", lambda inputs, reader, rows: calibration_rows.extend(rows))
    cache = Cache.open(swapped_cache)
    RunPredictor.from_run(Run(trained_run), cache, cache.list_frames(scored_split), current_cues=True)
    assert calibration_rows == cache.list_frames(expected_split)


def test_only_the_swapped_statistics_change(trained_run, swapped_cache):
    cache, original = Cache.open(swapped_cache), Run(trained_run).load_network(CPU)
    network = RunPredictor.from_run(
        Run(trained_run), cache, cache.list_frames("test"), current_cues=True, device=CPU
    ).network
    changed = {key for key, value in network.state_dict().items() if not value.equal(original.state_dict()[key])}
    assert changed == {f"cues.edges_cue.{name}" for name in ("scale", "centre", "worst")}
    actual, reference = get_cue_input(network, "edges"), get_cue_input(original, "edges")
    assert float(actual.scale / reference.scale) == pytest.approx(0.5, abs=0.01)
    assert [actual.centre - reference.centre, actual.worst - reference.worst] == pytest.approx([2, 2], abs=0.1)


def test_recalibration_falls_back_to_the_training_cache(cache, write_frame):
    run = thirdeye.train(cache, steps=1).run
    write_frame("other", "0", 99, "test")
    options = {"preset": "classical", "specialists": {"edges": RESCALED}, "depth_scale": 1000, "focal": 40}
    thirdeye.extract("folder", "other", **options)
    test_cache = Cache.open("store/other.zarr")
    with pytest.raises(CacheError, match="no train frames"):
        RunPredictor.from_run(Run(run), test_cache, test_cache.list_frames("test"), current_cues=True)
    thirdeye.extract("folder", "photos", specialists={"edges": RESCALED})
    assert (
        "photos.zarr"
        in RunPredictor.from_run(Run(run), test_cache, test_cache.list_frames("test"), True).swaps["edges"].note
    )


def test_compare_and_probe_recalibrate_and_name_the_swap(cli, trained_run, swapped_cache):
    shutil.copytree(trained_run, "copy")
    expected = thirdeye.evaluate("copy", swapped_cache, current_cues=True).scores[0].means["abs_rel"]
    comparison = cli.json("compare copy", trained_run, "--current-cues --cache", swapped_cache)
    assert comparison["rows"][0]["abs_rel"] == pytest.approx(expected) and RESCALED in comparison["notes"][0]
    probe_result = cli.json("probe --run copy --current-cues --cache", swapped_cache)
    assert probe_result["probes"]["intact"]["abs_rel"] == pytest.approx(expected)
    assert "edges" in probe_result["swaps"] and probe_result["blank_frames"] is None


def test_fine_tuning_recalibrates_a_swapped_cue(trained_run, swapped_cache):
    result = thirdeye.train(swapped_cache, init=trained_run, recipe="finetune", steps=1)
    actual, reference = (get_cue_input(Run(run).load_network(CPU), "edges") for run in (result.run, trained_run))
    assert float(actual.scale / reference.scale) == pytest.approx(0.5, abs=0.01) and RESCALED in result.swaps["edges"]


def test_another_context_is_rejected_by_eval_and_relearned_by_train(cache):
    thirdeye.extract("folder", "photos", specialists={"context": "swapped_specialists:RgbContext"})
    thirdeye.train(cache, "first", steps=1)
    thirdeye.extract("folder", "photos", specialists={"context": "swapped_specialists:BgrContext"})
    with pytest.raises(RunError, match="BgrContext"):
        thirdeye.evaluate("first", current_cues=True)
    thirdeye.train(cache, "second", thirdeye.Recipe(learning_rate=1e-12), "first", steps=1)
    network = Run("second").load_network(CPU)
    assert get_cue_input(network, "context").weights.weight.abs().max() < 1e-6
    assert get_cue_input(network, "edges").weights.weight.abs().max() > 1e-2


CONTEXT = Cue(name="context", channels=512, low=-8, high=8, stride=16)
EMBEDDING = Cue(name="embedding", channels=32, low=-8, high=8, stride=16)
SEGMENTS = Cue(name="segments", channels=25, low=0, high=1, description="class probabilities")


@pytest.mark.parametrize(
    ("trained_cue", "current_cue", "is_compatible"),
    [
        (EDGES, EDGES, True),
        (EDGES, Cue(name="edges", channels=1, low=0, high=1), True),
        (SEGMENTS, SEGMENTS, True),
        (INVERSE_PRIOR, INVERSE_PRIOR, True),
        (METRIC_PRIOR, INVERSE_PRIOR, False),
        (CONTEXT, CONTEXT, False),
        (EMBEDDING, EMBEDDING, False),
        (EDGES, EDGES.model_copy(update={"stride": 4}), False),
        (NORMALS, NORMALS.model_copy(update={"low": 0}), False),
        (NORMALS, NORMALS.model_copy(update={"mirror_negates": (1,)}), False),
        (NORMALS, NORMALS.model_copy(update={"description": "x right, y up"}), False),
    ],
)
@pytest.mark.parametrize("specialist", ["a", "b"])
def test_a_swap_requires_channels_of_the_same_meaning(trained_cue, current_cue, is_compatible, specialist):
    versions = build_version(trained_cue, head="1"), build_version(current_cue, specialist, head="2")
    (swap,) = find_cue_swaps(*({trained_cue.name: version} for version in versions)).values()
    assert (swap.find_incompatibility() is None) == is_compatible


def test_a_moved_onnx_description_is_not_a_swap():
    versions = ({"context": build_version(CONTEXT, path, weights="1")} for path in ("a/x.toml", "b/y.toml"))
    assert find_cue_swaps(*versions) == {}


def test_a_custom_full_size_cue_is_not_the_guide(cache):
    thirdeye.extract("folder", "photos", specialists={"albedo": "swapped_specialists:Albedo"})
    recipe = thirdeye.Recipe(model=thirdeye.ModelSettings(upsampling="guided"))
    thirdeye.train(cache, "run", recipe, steps=1)
    thirdeye.train(cache, "no-edges", recipe, steps=1, without=["edges"])
    assert [Run(name).load_network(CPU).guide for name in ("run", "no-edges")] == ["edges", "image"]


@pytest.mark.parametrize(("run_format", "expected_guide"), [(3, "edges"), (2, "albedo")])
def test_a_stored_run_keeps_the_guide_that_it_trained_with(run_format, expected_guide):
    record = json.loads((Path(__file__).parents[1] / "run_format_3/run.json").read_text())
    if run_format == 2:
        del record["guide"]
    Path("run.json").write_text(json.dumps(record | {"format": run_format}))
    network = Run(".").read_record().build_network().eval()
    batch = {"image": torch.rand(1, 3, 32, 48), "intrinsics": torch.tensor([[40, 40, 24, 16.0]])}
    for cue_input in network.cue_inputs:
        cue = cue_input.cue
        batch[cue.name] = torch.rand(1, cue.channels, *cue.grid(32, 48))
        batch[f"{cue.name}_log_variance"] = torch.zeros(1, 1, *cue.grid(32, 48))
        torch.nn.init.zeros_(cue_input.weights.weight)  # so that a cue can act only as the guide
    log_depth = network(batch).log_depth
    guides = [
        name for name in ("albedo", "edges") if not network(batch | {name: 0 * batch[name]}).log_depth.equal(log_depth)
    ]
    assert guides == [expected_guide]
