"""The fusion network and its modules."""

import math

import cv2
import numpy as np
import pytest
import torch

from thirdeye import EDGES, LAYOUT, NORMALS, Cue
from thirdeye.fusion.model import upsampling
from thirdeye.fusion.model.bins import AdaptiveBins
from thirdeye.fusion.model.gate import CueInput
from thirdeye.fusion.model.memory import MemoryAccess
from thirdeye.fusion.model.network import FusionNetwork
from thirdeye.fusion.model.settings import ModelSettings
from thirdeye.fusion.model.stages import build_v1_stem
from thirdeye.fusion.runs.recipe import RECIPES
from thirdeye.fusion.training.losses import compute_depth_losses

CUES = [EDGES, NORMALS, LAYOUT, Cue(name="type", channels=20, low=-8, high=8, stride=16)]


def make_random_batch(size, cues=CUES, batch_size=2):
    torch.manual_seed(0)
    batch = {"image": torch.rand(batch_size, 3, *size), "intrinsics": torch.tensor([[1.0, 1, 20, 15]] * batch_size)}
    for cue in cues:
        batch[cue.name] = torch.rand(batch_size, cue.channels, *cue.grid(*size))
        batch[f"{cue.name}_log_variance"] = torch.randn(batch_size, 1, *cue.grid(*size))
    return batch


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("size", [(16, 16), (37, 61), (130, 17)])
@pytest.mark.parametrize("cues", [CUES, []])
def test_depth_is_independent_of_other_batch_items(recipe, size, cues):
    network, batch = FusionNetwork(cues, RECIPES[recipe].model).eval(), make_random_batch(size, cues)
    batch_log_depth = network(batch).log_depth
    assert batch_log_depth.shape == (2, 1, *size)
    torch.testing.assert_close(
        network({key: value[1:] for key, value in batch.items()}).log_depth, batch_log_depth[1:], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("use_autocast", [False, True])
def test_all_weights_get_gradients_from_a_float32_loss(recipe, use_autocast):
    """DDP requires a gradient for every weight, including those of the last memory write."""
    network, batch = FusionNetwork(CUES, RECIPES[recipe].model), make_random_batch((32, 48))
    depth = torch.tensor([0.001, 100_000, 2]).repeat(2, 1, 32, 16)
    optimizer = torch.optim.Adam(network.parameters())
    for _ in range(2):  # zero-initialized weights block upstream gradients in the first step
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=use_autocast):
            output = network(batch)
        total = compute_depth_losses(
            output, output.log_depth - depth.log(), torch.ones_like(depth), network.bins.prior, RECIPES[recipe].loss
        )["total"]
        (total.sum() + output.log_error.mean()).backward()
        optimizer.step()
    assert total.dtype == output.log_depth.dtype == torch.float32
    for name, weight in network.named_parameters():
        assert weight.grad.any() and weight.grad.isfinite().all(), name


def test_gate_is_centered_and_clamped_exponential():
    cue_input = CueInput(NORMALS, ModelSettings(gate_clamp=(-2, 4)), 0)
    cue_input.calibrate(torch.ones(1, 3, 2, 2), torch.full((1, 1, 2, 2), -3.0))
    log_variance = torch.tensor([-3, -2, -12, 4.0]).view(1, 1, 1, 4)
    projection = cue_input(torch.ones(1, 3, 1, 4), cue_input.compute_excess(log_variance))["v2"][0, 0, 0]
    assert (projection / projection[0]).tolist() == pytest.approx(
        [1, math.exp(-1), math.exp(2), math.exp(-4)], rel=1e-4
    )


def test_memory_is_equivariant_to_slot_order():
    torch.manual_seed(0)
    access, tokens, memory = MemoryAccess(16, ModelSettings()), torch.randn(1, 30, 16), torch.randn(1, 32, 128)
    expected = access(tokens, memory, torch.ones(1, 1))
    flipped = access(tokens, memory.flip(1), torch.ones(1, 1))
    torch.testing.assert_close((flipped[0], flipped[1].flip(1)), expected)


def test_initial_write_gate_is_one_tenth():
    torch.manual_seed(0)
    access, tokens, memory = MemoryAccess(16, ModelSettings()), torch.randn(1, 30, 16), torch.randn(1, 32, 128)
    torch.nn.init.zeros_(access.written.weight)
    torch.nn.init.ones_(access.written.bias)
    torch.testing.assert_close(access(tokens, memory, torch.ones(1, 1))[1], 0.9 * memory + 0.1)


def test_memory_is_reset_unless_passed():
    network, batch = FusionNetwork(CUES, ModelSettings()).eval(), make_random_batch((32, 32))
    first_output = network(batch)
    assert torch.equal(network(batch).log_depth, first_output.log_depth)
    assert not torch.equal(network(batch, first_output.memory).log_depth, first_output.log_depth)


def test_paper_head_has_the_published_parameter_count():
    head = AdaptiveBins(192, 64, RECIPES["paper"].model)
    assert sum(weight.numel() for weight in head.parameters()) == pytest.approx(0.9e6, rel=0.1)


def test_guided_filter_matches_opencv_box_filter():
    generator = np.random.default_rng(0)
    coarse, guide = generator.random((10, 12)), generator.random((40, 48))
    depth = cv2.resize(coarse, (48, 40))

    def apply_box_filter(x):
        return cv2.blur(x, (9, 9))

    covariance = apply_box_filter(guide * depth) - apply_box_filter(guide) * apply_box_filter(depth)
    variance = apply_box_filter(guide**2) - apply_box_filter(guide) ** 2
    slope = covariance / (variance + 1e-3)
    expected = apply_box_filter(slope) * guide + apply_box_filter(
        apply_box_filter(depth) - slope * apply_box_filter(guide)
    )
    actual = upsampling.upsample_guided(torch.tensor(coarse)[None, None], torch.tensor(guide)[None, None])[0, 0]
    np.testing.assert_allclose(actual[8:-8, 8:-8], expected[8:-8, 8:-8], atol=1e-6)


def test_convex_upsampling_is_initially_bilinear():
    coarse = torch.rand(1, 1, 5, 7)
    actual = upsampling.ConvexUpsampler(4)(coarse, torch.rand(1, 4, 5, 7), torch.rand(1, 3, 20, 28), 0)
    torch.testing.assert_close(actual, upsampling.upsample_bilinear(coarse))


def test_selu_matches_torch():
    x = torch.linspace(-20, 20, 1000, requires_grad=True)
    actual, reference = build_v1_stem(ModelSettings())[1](x), torch.selu(x)
    torch.testing.assert_close(actual, reference)
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(reference.sum(), x))


def test_weighted_guided_filter_matches_weighted_least_squares():
    generator = torch.Generator().manual_seed(0)
    coarse, guide, weights = (torch.rand(1, 1, side, side, generator=generator).double() for side in (2, 8, 8))
    # With a radius that spans the image, Eq. 3 is one ridge regression of the depth on the guide.
    root_weights = (weights / weights.numel()).sqrt().flatten().numpy()
    design = np.vstack([np.c_[guide.flatten(), np.ones(64)] * root_weights[:, None], [0.01**0.5, 0]])
    target = np.append(upsampling.upsample_bilinear(coarse).flatten().numpy() * root_weights, 0)
    slope, offset = np.linalg.lstsq(design, target)[0]
    actual = upsampling.upsample_guided(coarse, guide, weights, radius=7, epsilon=0.01)
    torch.testing.assert_close(actual, slope * guide + offset)


@pytest.mark.parametrize("v2_skip", [True, False])
def test_only_v2_skip_bypasses_v3(v2_skip):
    network = FusionNetwork([], ModelSettings(v2_skip=v2_skip, upsampling="bilinear"))
    network.v3[0].register_forward_pre_hook(lambda _, inputs: (inputs[0].detach(), *inputs[1:]))
    network(make_random_batch((16, 16), [])).log_depth.sum().backward()
    assert (network.v2.norm.weight.grad is not None) == v2_skip


def test_v2_repeats_share_one_block():
    network, outputs = FusionNetwork([], ModelSettings(v2_repeats=3)), []
    network.v2.register_forward_hook(lambda _, inputs, output: outputs.append((inputs[0], output)))
    network(make_random_batch((16, 16), []))
    assert len(outputs) == 3
    assert outputs[2][0] is outputs[1][1]


@pytest.mark.parametrize(("initial_bins", "expected"), [("prior", [0, 0.5, 4]), ("log", [0, 2, 4])])
def test_initial_bin_edges(initial_bins, expected):
    head = AdaptiveBins(4, 4, ModelSettings(bins=2, memory_slots=0, initial_bins=initial_bins))
    head.prior.copy_(torch.tensor([0, 0.5, 4]))
    assert head(torch.rand(1, 2, 4), None, torch.rand(1, 4, 2, 2))[1][0].tolist() == pytest.approx(expected)


def test_memory_temperature_divides_the_attention_scores():
    attention = []
    for temperature in 1, 0.25:
        torch.manual_seed(0)
        access = MemoryAccess(16, ModelSettings(memory_temperature=temperature))
        access.read.register_forward_hook(lambda _module, _inputs, output: attention.append(output))
        access(torch.randn(1, 30, 16), torch.randn(1, 32, 128), torch.ones(1, 1))
    torch.testing.assert_close(attention[1], (4 * attention[0].log()).softmax(2))
