import math

import pytest
import torch

from thirdeye.specialists import registry
from thirdeye.specialists.core.base import Images, validate_output


def compute_cue(cue_name, rgb):
    specialist = registry.build_specialist(cue_name, "classical")
    height, width = rgb.shape[2:]
    images = Images(rgb, torch.tensor([[50, 50, (width - 1) / 2, (height - 1) / 2]] * len(rgb)))
    return validate_output("classical", specialist.cue, images, specialist(images)).value


@pytest.fixture
def horizon_image():
    """Return a 64x64 image with a bright upper half and a dark lower half."""
    rgb = torch.full((1, 3, 64, 64), 0.2)
    rgb[:, :, :32] = 0.9
    return rgb


@pytest.mark.parametrize("cue_name", ["edges", "normals", "layout"])
def test_output_is_mirror_equivariant(cue_name):
    rgb = torch.rand(2, 3, 32, 48, generator=torch.Generator().manual_seed(0))
    expected = compute_cue(cue_name, rgb).flip(3)
    expected[:, registry.build_specialist(cue_name, "classical").cue.mirror_negates] *= -1
    torch.testing.assert_close(compute_cue(cue_name, rgb.flip(3)), expected, atol=1e-3, rtol=0)


def test_edges_peak_at_horizon(horizon_image):
    assert compute_cue("edges", horizon_image)[0, 0, :, 10].argmax() in (31, 32)


def test_layout_separates_ground_and_sky(horizon_image):
    layout = compute_cue("layout", horizon_image)[0, :, :, 8]
    assert layout[:2, -1].tolist() == pytest.approx([1, 0])
    assert layout[:2, 0].tolist() == pytest.approx([0, 1])
    assert layout[2, 0] == pytest.approx(math.atan(30 / 50), abs=0.01)


def test_normals_face_up_on_ground_and_down_on_sky(horizon_image):
    normal_y = compute_cue("normals", horizon_image)[0, 1, :, 8]
    assert normal_y[-1] < -0.8
    assert normal_y[0] > 0
