"""The loss terms, against values computed by hand."""

import math

import pytest
import torch

from thirdeye.fusion.model.network import FusionNetwork, NetworkOutput
from thirdeye.fusion.model.settings import ModelSettings
from thirdeye.fusion.runs.recipe import LossSettings
from thirdeye.fusion.training import losses
from thirdeye.fusion.training.losses import make_sky_pseudo_labels
from thirdeye.fusion.training.objective import Objective

PRIOR = torch.linspace(0, 2, 5)


def compute_terms(log_depth, depth, valid, metric=True):
    return losses.compute_depth_losses(
        NetworkOutput(log_depth, PRIOR[None], torch.empty(0), torch.zeros(1), torch.empty(0)),
        losses.compute_log_error(log_depth, {"depth": depth, "valid": valid, "metric": torch.tensor([metric])}),
        valid.float(),
        PRIOR,
        LossSettings(ssim=0.05),
    )


def test_scale_invariant_loss_value():
    error, mask = torch.tensor([[[[1.0, 3, 99]]]]), torch.tensor([[[[1.0, 1, 0]]]])
    assert losses.compute_scale_invariant_loss(error, mask, 0.5, root=False) == 5 - 0.5 * 4


@pytest.mark.parametrize("seed", range(4))
def test_losses_ignore_unmeasured_pixels(seed):
    torch.manual_seed(seed)
    depth, valid = torch.rand(1, 1, 37, 50) * 70 + 1, torch.rand(1, 1, 37, 50) < 0.05
    noise, sparse = torch.randn_like(depth), depth.where(valid, torch.nan)
    exact_terms = compute_terms(depth.log().where(valid, noise), sparse, valid)
    assert all(abs(term) < 1e-4 for term in exact_terms.values())
    noisy_terms = compute_terms(prediction := (depth.log() + noise).requires_grad_(), sparse, valid)
    assert all(noisy_terms[name] > 1e-3 for name in ("scale_invariant", "gradient", "ssim"))
    noisy_terms["total"].backward()
    assert prediction.grad[valid].all()
    assert not prediction.grad[~valid].any()
    assert compute_terms(depth.log() + 1, sparse, valid)["gradient"] < 1e-5


@pytest.mark.parametrize("valid_count", [0, 1])
def test_gradients_are_finite_with_few_valid_pixels(valid_count):
    depth = torch.zeros(1, 1, 16, 16)
    depth.view(-1)[:valid_count] = 1
    total = compute_terms(prediction := torch.zeros_like(depth, requires_grad=True), depth, depth > 0)["total"]
    total.backward()
    assert total.isfinite()
    assert prediction.grad.isfinite().all()


def test_uncertain_labels_have_less_weight():
    error, mask = torch.tensor([[[[0.0, 1]]]]), torch.ones(1, 1, 1, 2)
    log_variance = torch.tensor([[[[0, 3 * 0.05**2]]]]).log()
    label_weights = losses.compute_label_weights({"valid": mask > 0, "depth_log_variance": log_variance})
    output = NetworkOutput(error, PRIOR[None], torch.empty(0), torch.zeros(1), torch.empty(0))
    terms = losses.compute_depth_losses(output, error, mask, PRIOR, LossSettings(root=False), label_weights)
    assert terms["absolute"] == pytest.approx(0.25 / 1.25)
    assert terms["scale_invariant"] == pytest.approx(0.2 - 0.5 * 0.2**2)


def test_bin_divergence_value():
    # The first of two bins also covers half of the second quantile.
    divergence = losses.compute_bin_divergence(torch.tensor([[0, 3, 5.0]]), torch.tensor([0, 1, 5.0]))
    assert divergence == pytest.approx(0.75 * math.log(1.5) + 0.25 * math.log(0.5))


def test_non_metric_loss_is_scale_invariant():
    log_depth, depth = torch.rand(2, 1, 1, 32, 32, generator=torch.Generator().manual_seed(0)) + 1
    for metric in True, False:
        first, second = (compute_terms(log_depth, factor * depth, depth > 1.3, metric)["total"] for factor in (1, 50))
        assert torch.allclose(first, second, atol=1e-4) != metric


def test_flicker_loss_value():
    """Of three blocks, the first's error grows by 0.3, the second's moves inside the block, and the third is masked."""
    previous_error, error, mask = torch.zeros(3, 1, 1, 32, 96)
    error[..., :32], error[..., 64:] = 0.3, 9
    previous_error[..., 32:48], error[..., 48:64] = 0.5, 0.5
    mask[..., ::2, :64] = 1
    assert losses.compute_flicker_loss(error, previous_error, torch.ones_like(mask), mask) == pytest.approx(0.3 / 2)


def test_sky_loss_value():
    log_depth, is_sky = torch.tensor([[[[1.0, 2, 5, 1]]]]), torch.tensor([[[[True, True, True, False]]]])
    assert losses.compute_sky_loss(log_depth, torch.tensor([4.0]), is_sky) == (3 + 2 + 0 + 0) / 4


@pytest.mark.parametrize(("term", "clip_length"), [("sky", 1), ("flicker", 2)])
def test_objective_is_linear_in_term_weight(term, clip_length):
    torch.manual_seed(0)
    network, image = FusionNetwork([], ModelSettings()), torch.rand(2, 3, 32, 32)
    batch = {"image": image, "depth": torch.tensor([1.0, 2]).view(2, 1, 1, 1).expand(2, 1, 32, 32)}
    batch |= {"valid": image[:, :1] > 0.5, "sky": image[:, :1] < 0.5}
    batch |= {"intrinsics": torch.ones(2, 4), "metric": torch.ones(2, dtype=torch.bool)}
    zero_weight, unit_weight, double_weight = (
        Objective(network, LossSettings(**{term: weight}))(batch, clip_length)["total"].sum().item()
        for weight in range(3)
    )
    assert unit_weight - zero_weight > 0.3
    assert double_weight - unit_weight == pytest.approx(unit_weight - zero_weight, rel=1e-3)


@pytest.mark.parametrize(("max_depth", "log_variance", "sky_row_count"), [(60, -2.5, 12), (8, -2.5, 0), (60, -1, 0)])
def test_sky_labels_require_outdoor_unmeasured_confident_cells(max_depth, log_variance, sky_row_count):
    depth, layout = torch.zeros(1, 1, 32, 32), torch.zeros(1, 3, 8, 8)
    depth[..., 16::2, ::3], layout[:, 1, :6] = max_depth, 0.95
    batch = {"depth": depth, "valid": depth > 0, "sky": depth < 0, "layout": layout}
    sky, _ = make_sky_pseudo_labels(batch | {"layout_log_variance": torch.full((1, 1, 8, 8), log_variance)})
    assert sky[..., :sky_row_count, :].all()
    assert not sky[..., sky_row_count:, :].any()


def test_cells_above_lidar_get_column_depth():
    """Walls at 10 m and 40 m behind a road, and nothing measured on the right. The top row of cells is sky."""
    depth, layout = torch.zeros(1, 1, 32, 240), torch.zeros(1, 3, 8, 60)
    depth[..., 16, :80], depth[..., 16, 80:160], depth[..., 28, :160], layout[:, 1, 0] = 10, 40, 5, 0.95
    batch = {"depth": depth, "valid": depth > 0, "sky": depth < 0, "layout": layout}
    _, column_depth = make_sky_pseudo_labels(batch | {"layout_log_variance": torch.full((1, 1, 8, 60), -2.5)})
    assert column_depth[0, 0, 1, [5, 30, 55]].tolist() == [10, 40, 0]
    assert not column_depth[0, 0, 0].any()
    assert not column_depth[0, 0, 3:].any()
    log_depth = torch.full_like(depth, 20).log().requires_grad_()
    (loss := losses.compute_column_depth_loss(log_depth, column_depth)).backward()
    assert loss.item() == pytest.approx(2 * 40 * math.log(2) / (8 * 60))
    assert log_depth.grad.isfinite().all()
