"""`specialists adapt`, on a small generated timm ViT."""

import json
import shlex
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import timm
import torch

import thirdeye
from thirdeye.common.errors import CacheError, ConfigurationError, DataError, Interrupted, RunError
from thirdeye.fusion.adaptation import activation_cache
from thirdeye.fusion.adaptation.adapt import adapt
from thirdeye.fusion.adaptation.live_cues import TrainableBackbone, load_backbone_specialists
from thirdeye.fusion.finetune import adaptation_default
from thirdeye.fusion.finetune.training import Training
from thirdeye.fusion.runs.leakage import load_adapter_images, load_training_hashes
from thirdeye.fusion.runs.run import BEST_WEIGHTS_FILE, Run
from thirdeye.pipeline.cache import Cache
from thirdeye.pipeline.fitting.fit import fit_heads
from thirdeye.specialists.core.adapter import Adapter
from thirdeye.specialists.core.base import Images
from thirdeye.specialists.registry import build_specialist

CPU = torch.device("cpu")
SPECIALIST = "timm:test_vit.r160_in1k"
OPTIONS = {"steps": 3, "blocks": 2, "settings": {"learning_rate": 2e-3}}
SMALL_MODEL = {"model.v3_blocks": (1, 1), "model.v3_widths": (32, 32), "model.memory_slots": 0, "model.bins": 8}
INTRINSICS = torch.tensor([[40.0, 40, 24, 16]] * 2)


@pytest.fixture(scope="module")
def directory(tmp_path_factory, template):
    """A directory with the cache vit.zarr, and the run `start`, which has trained on it for one step."""
    directory = tmp_path_factory.mktemp("adaptation")
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), path := directory / "vit.safetensors")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CONFIG_HOME", str(directory / "settings"))
        monkeypatch.setattr("thirdeye.fusion.reports.evaluation.write_report", lambda *_: None)  # plots are slow
        monkeypatch.setattr("thirdeye.specialists.wrappers.timm_backbone.download_from_hub", lambda *_: path)
        options = {"preset": "none", "specialists": {"context": SPECIALIST}, "depth_scale": 1000, "focal": 40}
        thirdeye.extract("folder", template / "photos", directory / "vit.zarr", limit=16, **options)
        thirdeye.train(directory / "vit.zarr", directory / "start", steps=1, settings=SMALL_MODEL)
        yield directory


@pytest.fixture(scope="module")
def adapted(directory):
    return adapt(directory / "vit.zarr", directory / "start", directory / "adapted", **OPTIONS)


def create_backbone(run_directory, rank=None, blocks=None, cache_activations=False):
    run = Run(run_directory)
    specialists = load_backbone_specialists(run, run.read_record().cues, CPU)
    return TrainableBackbone(specialists, rank, blocks, 0, CPU, cache_activations)


def test_merged_weights_equal_the_trained_branches(directory, adapted):
    rgb = torch.rand(2, 3, 32, 48)
    specialist = build_specialist("context", SPECIALIST, Path(adapted.weights["context"]))
    specialist.load(CPU)
    merged = specialist(Images(rgb, INTRINSICS)).value
    branched, original = (
        create_backbone(run).compute_cues(rgb, INTRINSICS)["context"] for run in (adapted.run, directory / "start")
    )
    assert torch.allclose(merged, branched, atol=1e-3)
    assert (merged - original).abs().max() > 0.05


def test_merge_adds_the_product_of_the_factors():
    network = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))
    torch.nn.init.eye_(network[0].weight)
    adapter = Adapter.from_factors({"0": (torch.tensor([[1.0, 2]]), torch.tensor([[3.0], [4]]))})
    adapter.merge_into(network)
    assert network[0].weight.tolist() == [[4, 6], [4, 9]]
    with pytest.raises(DataError, match="'0'"):
        adapter.merge_into(torch.nn.Sequential(torch.nn.Linear(3, 2)))


def test_dinov2_cues_share_a_backbone_only_with_equal_adapters():
    def build_adapted(cue, value):
        adapter = Adapter.from_factors({"blocks.11.mlp.fc2": (torch.ones(1, 1536), torch.full((384, 1), value))})
        content = build_specialist(cue, "dinov2-s").serialize_with_adapter(adapter, {}, [])
        (path := Path(f"{cue}-{value}.safetensors")).write_bytes(content)
        return build_specialist(cue, "dinov2-s", path)

    edges, layout, other = build_adapted("edges", 1), build_adapted("layout", 1), build_adapted("edges", 2)
    original = build_specialist("edges", "dinov2-s")
    assert edges.backbone == layout.backbone and len({item.backbone for item in (edges, other, original)}) == 3
    assert edges.identity()["adapter"] != other.identity()["adapter"] and "adapter" not in original.identity()


def test_corrupt_adapter_is_rejected(adapted):
    content = bytearray(Path(adapted.weights["context"]).read_bytes())
    factor = next(iter(Adapter.read(Path(adapted.weights["context"])).factors.values()))[0]
    content[content.index(factor.numpy().tobytes())] ^= 1
    Path("corrupt.safetensors").write_bytes(content)
    with pytest.raises(DataError, match=r"corrupt\.safetensors"):
        build_specialist("context", SPECIALIST, Path("corrupt.safetensors"))


@pytest.mark.parametrize(("max_bytes", "expected_passes"), [(2**20, 3), (0, 6)])
def test_cached_activations_give_the_same_cues(directory, monkeypatch, max_bytes, expected_passes):
    monkeypatch.setattr(activation_cache, "MAX_CACHED_BYTES", max_bytes)
    cached, uncached = (create_backbone(directory / "start", 2, 1, flag) for flag in (True, False))
    passes, rgb = [], torch.rand(3, 3, 32, 48)
    cached.network.model.blocks[0].block.register_forward_hook(lambda *_: passes.append(1))
    for indices in [0, 1], [2, 0], [1, 2]:
        actual, expected = (item.compute_cues(rgb[indices], INTRINSICS)["context"] for item in (cached, uncached))
        assert torch.allclose(actual, expected, atol=1e-3)
    assert len(passes) == expected_passes


def test_copied_run_predicts_and_scores_as_it_validated(cli, directory, template, adapted):
    shutil.copytree(adapted.run, "copy")
    shutil.copytree(directory / "vit.zarr", "vit.zarr")
    Path(adapted.run).rename(hidden := directory / "hidden")
    try:
        with pytest.raises(CacheError, match="--weights context=copy") as error:
            thirdeye.evaluate("copy", "vit.zarr")
        cli(*map(Path, shlex.split(str(error.value).split("`")[1])[1:]), "--limit 16")
        score = thirdeye.evaluate("copy", "vit.zarr", split="val").scores[0]
        predicted = thirdeye.load("copy").predict(template / "photos/test/images/35.png").cues["context"]
    finally:
        hidden.rename(adapted.run)
    assert adapted.val_abs_rel < adapted.initial_val_abs_rel
    assert score.means["abs_rel"] == pytest.approx(adapted.val_abs_rel, rel=0.02)
    assert predicted == pytest.approx(thirdeye.CueDataset("vit.zarr", "test")[0]["context"], abs=0.04)


def test_interrupted_adaptation_resumes_exactly(directory, adapted, monkeypatch):
    monkeypatch.setattr("thirdeye.fusion.training.trainer.LOG_INTERVAL", 1)

    def interrupt(name, value, step):
        if step == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted, match="step 2"):
        adapt(directory / "vit.zarr", directory / "start", callback=interrupt, **OPTIONS)
    resumed = adapt(directory / "vit.zarr", directory / "start", **OPTIONS)
    assert resumed.run == str(Path("runs/vit-adapted")) and not Path("runs/vit-adapted/adaptation").exists()
    assert Adapter.read(Path(resumed.weights["context"])) == Adapter.read(Path(adapted.weights["context"]))
    actual, expected = (Run(result.run).load_tensors(BEST_WEIGHTS_FILE)[0] for result in (resumed, adapted))
    assert all(torch.equal(actual[key], expected[key]) for key in expected)


def test_finished_run_is_never_overwritten(cli, read_files, directory, adapted):
    files = read_files(adapted.run)
    command = "specialists adapt --cache", directory / "vit.zarr", "--init", directory / "start", "--blocks 2"
    options = "--steps 3 --set learning_rate=2e-3 --run"
    assert "--weights context=" in cli(*command, options, Path(adapted.run)).stdout
    assert "other rank" in cli.fails(*command, "--rank 2", options, Path(adapted.run))
    assert "without adaptation" in cli.fails(*command, options, directory / "start")
    assert {name: content for name, (content, _) in read_files(adapted.run).items()} == {
        name: content for name, (content, _) in files.items()
    }


def test_new_run_inherits_the_frames_of_an_adapter(template, adapted):
    shutil.copytree(template / "photos/train", "swapped/test")
    shutil.copytree(template / "photos/test", "swapped/train")
    weights = shutil.copy(adapted.weights["context"], "context.safetensors")
    options = {"preset": "none", "specialists": {"context": SPECIALIST}, "depth_scale": 1000, "focal": 40}
    cache = thirdeye.extract("folder", "swapped", weights={"context": weights}, limit=7, **options).cache
    run = Run(thirdeye.train(cache, steps=1).run)
    with pytest.raises(RunError, match="every test frame"):
        thirdeye.evaluate(run.directory, cache)
    assert load_training_hashes(run).complete
    Path(weights).unlink()
    assert not load_adapter_images(run.read_record().cues.values(), [Cache.open(cache)]).complete


def test_adapted_run_trains_on_from_a_cache_without_its_cues(template, adapted):
    result = adapt(template / "photos.zarr", adapted.run, steps=1)
    assert (result.frames, result.parameters) == (30, adapted.parameters)
    assert "--specialist context=timm:" in result.commands[0]
    with pytest.raises(ConfigurationError, match="rank=8"):
        create_backbone(adapted.run, rank=4)


@pytest.mark.parametrize(("options", "value"), [({"blocks": 7}, "got 7"), ({"rank": 0}, "got 0")])
def test_rank_and_blocks_are_validated(directory, options, value):
    with pytest.raises(ConfigurationError, match=value):
        create_backbone(directory / "start", **options)


def test_run_without_a_backbone_is_rejected(template, trained_run):
    with pytest.raises(RunError, match="'context'"):
        adapt(template / "photos.zarr", trained_run)
    assert not Path("runs").exists()


def test_heads_are_not_fitted_on_an_adapter(directory, adapted):
    weights = {"context": Path(adapted.weights["context"])}
    with pytest.raises(ConfigurationError, match="adapter"):
        fit_heads([directory / "vit.zarr"], Path("heads"), specialists={"context": SPECIALIST}, weights=weights)


@pytest.fixture
def finetune_arguments(directory, write_frame):
    for index in range(10):
        write_frame("walk", f"{index}", 100 + index)
    return "finetune walk --depth-scale 500 --intrinsics 40,40,23.5,15.5 --steps 2 --init", directory / "start"


def set_estimated_minutes(monkeypatch, minutes):
    monkeypatch.setattr(adaptation_default, "estimate_adaptation_minutes", lambda *_: minutes)


def test_finetune_adapts_by_default_and_resumes_with_a_longer_estimate(cli, finetune_arguments, monkeypatch):
    output = cli(*finetune_arguments, "--json")
    result = json.loads(output.stdout)
    assert output.stderr.index("adaptation takes about") < output.stderr.index("$ thirdeye extract")
    assert result["adapted"] and result["after"]["abs_rel"] < result["before"]["abs_rel"]
    scored, final = (Run(result[key]).read_record() for key in ("scored_run", "run"))
    assert "adapter" in final.cues["context"].identity and Path(final.init).name == "walk-held-out"
    assert Path(scored.init).name == "walk-frozen" and final.cues["context"].identity == scored.cues["context"].identity
    assert thirdeye.load(result["run"])("walk/images/0.png").min() > 0

    set_estimated_minutes(monkeypatch, 16)
    repeated = cli.json(*finetune_arguments)
    assert repeated["adapted"] and repeated["run"] == result["run"]


def test_finetune_keeps_the_backbone_frozen_beyond_the_time_limit(cli, finetune_arguments, monkeypatch):
    set_estimated_minutes(monkeypatch, 16)
    output = cli(*finetune_arguments, "--no-refit --run frozen").stderr
    assert "16 minutes on cpu. --adapt" in output and "$ thirdeye train" in output

    set_estimated_minutes(monkeypatch, 15)
    assert not cli.json(*finetune_arguments, "--no-refit --run frozen")["adapted"]
    assert "--no-adapt" in cli.fails(*finetune_arguments, "--no-refit --run frozen --adapt")


@pytest.mark.parametrize(
    ("labels", "settings", "expected"),
    [("sensor", {}, True), ("stereo", {}, False), ("sfm", {}, False), ("sensor", {"learning_rate": 1e-3}, False)],
)
def test_default_adaptation_requires_sensor_labels_and_no_settings(directory, monkeypatch, labels, settings, expected):
    set_estimated_minutes(monkeypatch, 15)
    training = Training(Run(directory / "start"), None, None, settings)
    recording = SimpleNamespace(cache="store/walk.zarr", survey=SimpleNamespace(labels=labels))
    assert adaptation_default.should_adapt(training, None, [recording], True, CPU) == expected
