"""The texel grid of all textures, and tileable noise on it."""

import numpy as np
from numpy.random import Generator

TEXTURE_SIZE = 256  # texels per side
V, U = (np.mgrid[:TEXTURE_SIZE, :TEXTURE_SIZE] + 0.5) / TEXTURE_SIZE  # texture coordinates of the texel centers


def generate_noise(rng: Generator, exponent: float, anisotropy: float = 1.0) -> np.ndarray:
    """Generate tileable noise with a power-law spectrum.

    Args:
        rng: The source of the phases.
        exponent: The amplitude is proportional to frequency ** -exponent.
        anisotropy: The factor by which features are elongated along u.

    Returns:
        (TEXTURE_SIZE, TEXTURE_SIZE), with zero mean and unit variance.
    """
    frequency = np.hypot(np.fft.fftfreq(TEXTURE_SIZE)[:, None], np.fft.rfftfreq(TEXTURE_SIZE) * anisotropy)
    frequency[0, 0] = np.inf  # Removes the DC component.
    phasors = np.exp(2j * np.pi * rng.random(frequency.shape))
    noise = np.fft.irfft2(phasors * (frequency + 2 / TEXTURE_SIZE) ** -exponent)
    return noise / noise.std()
