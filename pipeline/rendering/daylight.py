"""Random outdoor lighting and weather for the varied scene kinds."""

import math
from random import Random

from .materials import sample_color
from .sampling import sample_log_uniform
from .scene import Lighting, Sky, Weather

_SUN_DISTANCE = 1e4  # metres, measured horizontally


def sample_daylight(rng: Random) -> Lighting:
    """Sample a clear, sunset or overcast sky from `rng`, with clouds, haze and ground cover."""
    condition = rng.choice(["clear", "clear", "clear", "sunset", "overcast", "overcast"])
    azimuth = rng.uniform(0, math.tau)
    elevation = rng.uniform(0.1, 0.35) if condition == "sunset" else rng.uniform(0.4, 1.3)

    # The values for a clear sky, which the other conditions override.
    direct = sample_color(rng, (0.08, 0.13), (0, 0.25), (1.2, 2.4))
    ambient = sample_color(rng, (0.56, 0.63), (0.05, 0.4), (0.3, 0.75))
    zenith = sample_color(rng, (0.56, 0.63), (0.35, 0.85), (0.55, 1))
    horizon = sample_color(rng, (0.53, 0.6), (0.03, 0.3), (0.8, 1))
    cloud_cover = rng.uniform(0, 0.7)
    lit_cloud = (1.0, 1.0, 1.0)
    shaded_cloud = sample_color(rng, (0.58, 0.63), (0.03, 0.25), (0.55, 0.9))
    if condition == "sunset":
        direct = sample_color(rng, (0.03, 0.12), (0.25, 0.6), (1, 2.4))
        horizon = sample_color(rng, (0.03, 0.12), (0.25, 0.6), (0.75, 1))
        lit_cloud = sample_color(rng, (0, 0.12), (0.1, 0.5), (0.8, 1))
        shaded_cloud = sample_color(rng, (0.6, 0.8), (0.1, 0.35), (0.3, 0.6))
    elif condition == "overcast":
        direct = sample_color(rng, (0.5, 0.65), (0, 0.12), (0.1, 0.5))
        ambient = sample_color(rng, (0.5, 0.65), (0, 0.12), (0.5, 1.1))
        lit_cloud = sample_color(rng, (0.55, 0.62), (0, 0.12), (0.75, 1))
        horizon = sample_color(rng, (0.55, 0.62), (0, 0.12), (0.7, 1))
        shaded_cloud = sample_color(rng, (0.55, 0.62), (0, 0.12), (0.35, 0.9))
        cloud_cover = rng.uniform(0.65, 1.1)

    weather = Weather(
        cloud_colors=(lit_cloud, shaded_cloud),
        grass_color=sample_color(rng, (0.11, 0.31), (0.3, 0.7), (0.28, 0.52)),
        ripple_amplitude=sample_log_uniform(rng, 0.03, 0.6),
        snow_altitude=rng.choice([-50, rng.uniform(10, 70), math.inf, math.inf, math.inf]),
        cloud_frequency=sample_log_uniform(rng, 0.08, 0.4),
        grass_min_normal_z=rng.uniform(0.55, 1.2),
    )
    return Lighting(
        position=(
            _SUN_DISTANCE * math.cos(azimuth),
            _SUN_DISTANCE * math.sin(azimuth),
            _SUN_DISTANCE * math.tan(elevation),
        ),
        radius=1500 if condition == "overcast" else 120,
        falloff_distance=math.inf,
        direct_color=direct,
        ambient_color=ambient,
        occlusion_radius=2.0,
        sky=Sky(zenith, horizon, cloud_cover, visibility=sample_log_uniform(rng, 350, 5000), weather=weather),
    )
