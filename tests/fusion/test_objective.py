"""The training objective: each term has a weight and a logged value, and `without` changes only the network's input."""

import copy
from collections import defaultdict

import pytest
import torch

import thirdeye
from thirdeye import LAYOUT, LossSettings, ModelSettings, Recipe
from thirdeye.fusion.data.augment import CLEAN_LAYOUT_KEY
from thirdeye.fusion.evaluation.metrics import STANDARD_METRICS
from thirdeye.fusion.model.network import FusionNetwork
from thirdeye.fusion.runs.run import Run
from thirdeye.fusion.training.objective import Objective

WEIGHT_NAMES = [name for name in LossSettings.model_fields if name not in ("scale_invariance", "root", "own")]
TINY_MODEL = ModelSettings(v1_widths=(4, 4), v2_width=8, v3_widths=(8, 8), v3_blocks=(1, 1), memory_slots=2, bins=4)


def make_lidar_clip():
    """Two frames with depth in their lower half, below a row of sky cells and three rows of solid cells."""
    torch.manual_seed(0)
    depth, layout = torch.zeros(2, 1, 32, 32), torch.zeros(2, 3, 8, 8)
    depth[..., 16:, :], layout[:, 1, 0] = 30 + 30 * torch.rand(2, 1, 16, 32), 0.95
    batch = {"image": torch.rand(2, 3, 32, 32), "depth": depth, "valid": depth > 0, "sky": depth < 0}
    batch |= {"layout": layout, "layout_log_variance": torch.full((2, 1, 8, 8), -2.5)}
    return batch | {"intrinsics": torch.ones(2, 4), "metric": torch.ones(2, dtype=torch.bool)}


@torch.no_grad()
def compute_terms(weights, batch, cues=(LAYOUT,)):
    torch.manual_seed(0)
    network = FusionNetwork(cues, TINY_MODEL)
    network.bins.width.weight.normal_()  # moves the bins from their prior
    teacher = copy.deepcopy(network)
    teacher.log_focal += 1
    return {name: term.item() for name, term in Objective(network, LossSettings(**weights), teacher)(batch, 2).items()}


def test_total_is_the_weighted_sum_of_all_terms():
    weights = {name: index + 1.0 for index, name in enumerate(WEIGHT_NAMES)}
    terms = compute_terms(weights, make_lidar_clip())
    total, terms["main"] = terms.pop("total"), terms.pop("scale_invariant")
    assert terms.keys() == weights.keys()
    assert min(terms.values()) > 1e-3
    assert total == pytest.approx(sum(weights[name] * term for name, term in terms.items()), rel=1e-6)


def test_zero_weights_give_zero_total():
    assert compute_terms(dict.fromkeys(WEIGHT_NAMES, 0), make_lidar_clip())["total"] == 0


def test_pseudo_labels_come_from_the_uncorrupted_layout():
    batch = make_lidar_clip()
    corrupted_batch = batch | {CLEAN_LAYOUT_KEY: batch["layout"], "layout": torch.rand_like(batch["layout"])}
    assert compute_terms({}, corrupted_batch, cues=()) == compute_terms({}, batch, cues=())


def test_logged_terms_sum_to_the_total_and_validation_logs_every_metric(template):
    logged = {}
    trained = thirdeye.train(
        template / "photos.zarr",
        recipe=Recipe(steps=1, model=TINY_MODEL),
        callback=lambda name, value, step: logged.update({name: value}),
    )
    weighted_terms = [value for name, value in logged.items() if name.startswith("weighted_loss/")]
    assert sum(weighted_terms) == pytest.approx(logged["loss/total"], rel=1e-5)
    means = thirdeye.evaluate(trained.run, split="val").scores[0].means
    for key in STANDARD_METRICS:
        assert logged[f"val/{key}"] == pytest.approx(means[key], rel=1e-2)


def test_without_layout_trains_on_the_same_batches(template, monkeypatch):
    def record_batch(objective, batch, clip_length):
        batches[len(objective.network.cue_inputs)].append(batch)
        return original_forward(objective, batch, clip_length)

    batches, original_forward = defaultdict(list), Objective.forward
    monkeypatch.setattr(Objective, "forward", record_batch)
    recipe = Recipe(steps=2, model=TINY_MODEL, augment={"cue_dropout": 0.3, "cue_corruption": 0.3})
    for without in [], ["layout"]:
        trained = thirdeye.train(template / "photos.zarr", recipe=recipe, without=without)
    assert list(Run(trained.run).read_record().cues) == ["edges", "normals"]
    assert len(batches[2]) == 2
    torch.testing.assert_close(batches[2], batches[3], atol=0, rtol=0)


def test_only_fine_cues_start_with_zero_weight_in_v2(template):
    trained = thirdeye.train(template / "photos.zarr", recipe=Recipe(steps=1, model=TINY_MODEL, learning_rate=1e-9))
    cues = Run(trained.run).load_network(torch.device("cpu")).cues
    v2_weights, guide_weights = cues["edges_cue"].weights.weight.tensor_split([TINY_MODEL.v2_width])
    assert v2_weights.abs().max() < 1e-6
    assert min(guide_weights.std(), cues["layout_cue"].weights.weight.std()) > 0.01


def test_missing_input_cue_raises(template):
    with pytest.raises(thirdeye.CacheError, match="no cue 'blur'"):
        thirdeye.train(template / "photos.zarr", recipe=Recipe(input_cues=("edges", "blur")))
