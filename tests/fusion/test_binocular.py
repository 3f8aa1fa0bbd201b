import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import thirdeye
from thirdeye.commands import studies as commands
from thirdeye.common.errors import ConfigurationError, RunError
from thirdeye.fusion.runs.run import Run
from thirdeye.fusion.studies.binocular import training
from thirdeye.fusion.studies.binocular.dataset import MAX_DEPTH, MIN_DEPTH, VIEWINGS, StereoDataset, prepare_ring_cache
from thirdeye.fusion.studies.binocular.metrics import compute_detection_metrics
from thirdeye.fusion.studies.binocular.study import evaluate_variant
from thirdeye.fusion.studies.binocular.training import VARIANTS, Experiment, ExperimentSettings
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.datasets.ring import Ring
from thirdeye.specialists.binocular.network import BinocularConfig, BinocularNetwork
from thirdeye.specialists.binocular.segments import Segments

TINY_CONFIG = BinocularConfig(side=32, width=0.1)
EXTRACT_COMMAND = "extract --dataset tartanair --size 32x48 --preset none"
STEREO_COMMAND = f"{EXTRACT_COMMAND} --specialist segments=binocular-stereo --weights segments=network.safetensors"


@pytest.fixture
def tiny_settings(monkeypatch):
    """Reduce --small to 2 epochs of 2 steps on one scene per split."""
    monkeypatch.setattr(training, "SMALL_SETTINGS", ExperimentSettings(design=TINY_CONFIG, scenes=1, epochs=2))
    monkeypatch.setattr(training, "STEPS_PER_EPOCH", 2)


@pytest.fixture(scope="module")
def ring_cache(tmp_path_factory):
    return prepare_ring_cache(tmp_path_factory.mktemp("ring") / "ring.zarr", 64, 1)


@pytest.fixture(scope="module")
def batch_by_viewing(ring_cache):
    dataset = StereoDataset(ring_cache, "test", torch.device("cpu"))
    return {viewing: dataset.get_batch(range(50), viewing) for viewing in VIEWINGS}


@pytest.fixture(scope="module")
def correspondences(ring_cache, batch_by_viewing):
    """Return each left pixel's column in the right image at the disparity of 224x224, and a mask of object pixels."""
    batch = batch_by_viewing["standard"]
    focal_at_224 = ring_cache.list_frames("test")[0].intrinsics[0] * 224 / 64
    metric_depth = MIN_DEPTH + batch.depth * (MAX_DEPTH - MIN_DEPTH)
    right_columns = (torch.arange(64) - focal_at_224 * 0.065 / metric_depth).round().long()
    return right_columns.clamp(min=0), (batch.classes[:, 0] > 0) & (right_columns >= 0)


@pytest.fixture
def stereo_sequence():
    """Write network.safetensors and a TartanAir sequence of one stereo pair, and return the sequence's directory."""
    BinocularNetwork(TINY_CONFIG).save_checkpoint(Path("network.safetensors"), ["ring: none"])
    directory = Path("data/tartanair/a/Easy/P001")
    for camera, red in ("left", 50), ("right", 200):
        (directory / f"image_{camera}").mkdir(parents=True)
        Image.new("RGB", (640, 480), (red, 0, 0)).save(directory / f"image_{camera}/0_{camera}.png")
    return directory


def test_parameter_count_matches_paper():
    with torch.device("meta"):
        network = BinocularNetwork(BinocularConfig())
    assert sum(parameter.numel() for parameter in network.parameters()) == Segments.parameters == 10_889_955
    assert sum(buffer.numel() for name, buffer in network.named_buffers() if "running" in name) == 11_968


def test_split_sizes_match_paper():
    split_sizes = Counter(frame.split for frame in Ring(DatasetOptions()).list_frames())
    assert split_sizes == {"train": 2000, "val": 350, "test": 200}


def test_cli_choices_match_library():
    assert (tuple(VARIANTS), tuple(VIEWINGS)) == (commands.VARIANTS, commands.VIEWINGS)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_selects_inputs_and_outputs(variant):
    left, right = torch.rand(2, 2, 3, 32, 64)
    network = BinocularNetwork(TINY_CONFIG.model_copy(update=VARIANTS[variant]))
    output = network(left, right)
    ignores_right_image = torch.equal(output.logits[:, 0], network(left, left).logits[:, 0])
    assert ignores_right_image == (variant == "monocular")
    assert (output.depth is None) == (variant in ("monocular", "segmentation-only"))
    assert torch.equal(output.logits[:, 0], network.predict_left_logits(left, right))


def test_detection_metrics_match_manual_calculation():
    confusion = np.zeros((1, 25, 25), int)
    confusion[0, :3, :3] = [[900, 100, 0], [16, 84, 0], [0, 10, 390]]
    hit_rate, false_alarm_rate, d_prime = (values[0] for values in compute_detection_metrics(confusion))
    assert hit_rate[:3] == pytest.approx([0.9, 0.84, 0.975])
    assert false_alarm_rate[:3] == pytest.approx([16 / 500, 10 / 400, 0])
    assert d_prime[1:3] == pytest.approx([0.9945 + 1.96, 1.96 + 2.5758], abs=1e-3)
    assert np.isnan(d_prime[3:]).all()


def test_disparity_is_independent_of_image_size(batch_by_viewing, correspondences):
    left_classes, right_classes = batch_by_viewing["standard"].classes.unbind(1)
    right_columns, is_object = correspondences
    assert (right_classes.gather(2, right_columns) == left_classes)[is_object].float().mean() > 0.9
    assert (right_classes == left_classes)[is_object].float().mean() < 0.6


def test_swapped_viewing_swaps_images_and_depth(batch_by_viewing, correspondences):
    standard, swapped = batch_by_viewing["standard"], batch_by_viewing["swapped"]
    right_columns, is_object = correspondences
    assert torch.equal(swapped.images, standard.images.flip(1))
    assert (swapped.depth.gather(2, right_columns) - standard.depth)[is_object].abs().median() < 0.005


def test_identical_viewing_repeats_left_labels(batch_by_viewing):
    assert torch.equal(batch_by_viewing["identical"].classes[:, 1], batch_by_viewing["standard"].classes[:, 0])


def test_normalized_depth_is_not_clipped(batch_by_viewing):
    depth = batch_by_viewing["standard"].depth
    assert 0 < depth.min() < depth.max() < 1


@pytest.mark.slow
def test_study_reports_all_findings(cli, tiny_settings):
    result = cli.json("binocular study --small --out study")
    assert len(result["orderings"]) == 15
    assert Path(result["report"]).read_text().count("<img") == 5
    eval_metrics = cli.json("binocular eval --out study")["viewings"]["swapped"]
    assert eval_metrics.items() < result["conditions"]["standard, swapped viewing"].items()


def test_resumed_training_is_bit_identical(cli, tiny_settings, monkeypatch):
    cli("binocular train --small --out uninterrupted")
    shutil.copytree("uninterrupted/ring.zarr", "resumed/ring.zarr")
    with monkeypatch.context() as patch:
        patch.setattr(Experiment, "is_finished", lambda _, val_losses: len(val_losses) == 1)
        cli("binocular train --small --out resumed")
    cli("binocular train --small --out resumed")
    expected, _ = Run("uninterrupted").load_tensors("standard.last.safetensors")
    actual, _ = Run("resumed").load_tensors("standard.last.safetensors")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_training_stops_after_15_epochs_without_improvement():
    experiment = Experiment(Path("study"))
    assert not experiment.is_finished([2, 1] + [3] * 14)
    assert experiment.is_finished([2, 1] + [3] * 15)


@pytest.mark.parametrize(
    ("kwargs", "pattern"), [({"epochs": 3}, "epochs=3.*epochs=150"), ({"small": True}, "small=True.*side=224")]
)
def test_rejects_settings_that_differ_from_stored(tmp_path, kwargs, pattern):
    (tmp_path / "binocular.json").write_text(ExperimentSettings().model_dump_json())
    with pytest.raises(ConfigurationError, match=pattern):
        Experiment(tmp_path, **kwargs)


def test_evaluation_requires_trained_weights():
    with pytest.raises(RunError, match=r"standard.safetensors.*binocular train"):
        evaluate_variant(Experiment(None), "standard", ["standard"])


def test_segments_require_weights(cli, stereo_sequence):
    assert "--weights segments=" in cli.fails(EXTRACT_COMMAND, "--specialist segments=binocular")


def test_monocular_segments_are_probabilities(cli, stereo_sequence):
    cli(EXTRACT_COMMAND, "--specialist segments=binocular --weights segments=network.safetensors")
    assert thirdeye.CueDataset("store/tartanair.zarr")[0]["segments"].sum(0).numpy() == pytest.approx(1, abs=0.06)


def test_stereo_segments_are_recomputed_when_right_image_changes(cli, stereo_sequence):
    assert [cli.json(STEREO_COMMAND)["computed"]["segments"] for _ in range(2)] == [1, 0]
    assert thirdeye.open_cache("store/tartanair.zarr")["right"]["value"][0, 0].mean() == 200
    Image.new("RGB", (640, 480)).save(stereo_sequence / "image_right/0_right.png")
    assert cli.json(STEREO_COMMAND)["computed"]["segments"] == 1


def test_stereo_segments_require_right_image(cli, stereo_sequence):
    shutil.copy(stereo_sequence / "image_left/0_left.png", stereo_sequence / "image_left/1_left.png")
    message = cli.fails(STEREO_COMMAND)
    assert "right image" in message
    assert "1 frame" in message
