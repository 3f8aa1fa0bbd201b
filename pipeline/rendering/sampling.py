"""Random distributions shared by the scene generators.

A seed determines a scene through the order of its random draws. Adding, removing or reordering a draw anywhere in this
package changes the rendered pixels, and requires a new `REVISION`.
"""

import math
from collections.abc import Callable
from random import Random

type Range = tuple[float, float]  # (low, high)


def sample_log_uniform(rng: Random, low: float, high: float) -> float:
    """Sample a log-uniform value in [`low`, `high`] from `rng`."""
    return low * (high / low) ** rng.random()


def sample_sinusoid(rng: Random, low: float, high: float, cycles: float = 1.0) -> Callable[[float], float]:
    """Sample a sinusoidal function of the path parameter t.

    Args:
        rng: The source of the phase and frequency.
        low: The function's minimum.
        high: The function's maximum.
        cycles: The mean number of periods over t in [0, 1].
    """
    phase = rng.uniform(0, math.tau)
    angular_frequency = math.tau * cycles * rng.uniform(0.7, 1.3)
    return lambda t: low + (high - low) * (1 + math.sin(phase + angular_frequency * t)) / 2
