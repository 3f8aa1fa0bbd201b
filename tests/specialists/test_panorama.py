import math

import pytest
import torch

from thirdeye.specialists.published.panorama import project_to_panorama, sample_columns

SIZE = (180, 360)  # one pixel per degree


def test_90_degree_camera_covers_one_cube_face():
    is_visible = project_to_panorama(torch.ones(1, 3, 20, 20), torch.tensor([[10, 10, 9.5, 9.5]]), SIZE)[0, 0] > 0.999
    assert is_visible[90].nonzero().flatten().tolist() == list(range(135, 225))  # nothing behind the camera
    assert is_visible[:, 180].nonzero().flatten().tolist() == list(range(45, 135))
    assert is_visible[:, 224].sum() == 70  # a cube's corner is 35.3 degrees above the horizon


def test_direction_samples_its_pinhole_projection():
    v, u = torch.meshgrid(torch.arange(30.0), torch.arange(40.0), indexing="ij")
    panorama = project_to_panorama(torch.stack([u, v, u])[None], torch.tensor([[25.0, 20, 15, 18]]), SIZE)
    longitude, elevation = math.radians(30.5), math.radians(20.5)
    expected = [15 + 25 * math.tan(longitude), 18 - 20 * math.tan(elevation) / math.cos(longitude)]
    assert panorama[0, :2, 69, 210].tolist() == pytest.approx(expected, abs=1e-3)


def test_projection_is_antialiased():
    stripes = (torch.arange(400) % 2).float().expand(1, 3, 400, 400)
    center = project_to_panorama(stripes, torch.tensor([[400, 400, 199.5, 199.5]]), SIZE)[..., 80:100, 170:190]
    assert (center - 0.5).abs().max() < 0.05


def test_columns_are_sampled_at_ray_longitude():
    longitudes = torch.arange(360.0)[None, None] - 179.5
    directions = torch.tensor([[0.0, 0, 1], [1, 5, 1], [-1, -2, math.sqrt(3)]]).T[None, :, None]
    assert sample_columns(longitudes, directions).flatten().tolist() == pytest.approx([0, 45, -30], abs=1e-3)
