import math

import pytest
import torch
from scipy.ndimage import gaussian_filter

from thirdeye.specialists.classical.blur import Blur
from thirdeye.specialists.core.base import Images


def estimate_blur(gray):
    """Return sigma and its standard deviation for `gray`, quantized to 8 bits."""
    rgb = (255 * torch.as_tensor(gray)).round().div(255).expand(1, 3, -1, -1)
    sigma, log_variance = Blur(None)(Images(rgb, torch.ones(1, 4)))
    return sigma[0, 0], (log_variance[0, 0] / 2).exp()


def make_step_edge(sigma, degrees, contrast=0.6, image_size=96):
    offsets = torch.arange(image_size) - image_size / 2 + 0.3
    distance = offsets * math.cos(math.radians(degrees)) + offsets[:, None] * math.sin(math.radians(degrees))
    return 0.2 + contrast * torch.special.ndtr(distance / sigma)


@pytest.mark.parametrize("size", [(16, 16), (19, 26)])
def test_noise_has_low_blur(check_cue_output, size):
    assert check_cue_output(Blur(None), size).value.mean() < 1


@pytest.mark.parametrize("degrees", [0, 20, 45, 90])
@pytest.mark.parametrize("expected_sigma", [0.5, 1, 2, 4])
def test_recovers_step_edge_sigma(expected_sigma, degrees):
    sigma, _ = estimate_blur(make_step_edge(expected_sigma, degrees))
    assert sigma[12, 12] == pytest.approx(expected_sigma, rel=0.05)


def test_recovers_low_contrast_sigma():
    sigma, _ = estimate_blur(make_step_edge(2, 0, contrast=0.1))
    assert sigma[12, 12] == pytest.approx(2, rel=0.15)


def test_recovers_sigma_per_region():
    blocks = torch.rand(6, 16, generator=torch.Generator().manual_seed(0)).kron(torch.ones(16, 16)).numpy()
    image = gaussian_filter(blocks, 1)
    image[:, 128:] = gaussian_filter(blocks, 3)[:, 128:]
    sigma, std = estimate_blur(image)
    for columns, expected_sigma in (slice(0, 24), 1), (slice(40, 64), 3):
        assert sigma[:, columns].median() == pytest.approx(expected_sigma, rel=0.15)
        assert ((sigma - expected_sigma).abs() < 2 * std)[:, columns].float().mean() > 0.9


def test_variance_increases_away_from_strong_edges():
    _, high_contrast_std = estimate_blur(make_step_edge(2, 0))
    _, low_contrast_std = estimate_blur(make_step_edge(2, 0, contrast=0.1))
    _, uniform_std = estimate_blur(torch.full((96, 96), 0.5))
    assert high_contrast_std[12, 12] < low_contrast_std[12, 12] < high_contrast_std[12, 0] < uniform_std.min()
