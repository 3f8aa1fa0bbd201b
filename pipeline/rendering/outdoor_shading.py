"""Shading of clouds, ground cover and water reflections. None of it changes the geometry."""

import numpy as np

from .atlas import sample_texture
from .classes import CLASS_IDS
from .gbuffer import GBuffer
from .scene import Scene, Sky, Weather
from .textures import TEXTURE_IDS


def _sample_noise(texture: str, u: np.ndarray, v: np.ndarray, footprint: np.ndarray) -> np.ndarray:
    """Sample the noise `texture` at points of any shape, in tiles. The result has mean near 0 and std near 0.2."""
    # cv2.remap is limited to 32,767 pixels per side, so the points are reshaped into rows of 256.
    reshaped = (np.resize(values, (u.size // 256 + 1, 256)) for values in (u, v, footprint))
    luminance = sample_texture(TEXTURE_IDS[texture], *reshaped)[0]
    return luminance.ravel()[: u.size].reshape(u.shape) - 0.67


def _lerp(start: np.ndarray, end: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Interpolate linearly from `start` to `end`, with `weight` clamped to [0, 1]."""
    return start + (end - start) * weight.clip(0, 1)


def shade_cloudy_sky(sky: Sky, weather: Weather, directions: np.ndarray, focal: float) -> np.ndarray:
    """Shade a sky gradient with two octaves of clouds.

    Args:
        sky: The gradient's colors and the cloud cover.
        weather: The clouds' colors and frequency.
        directions: (3, N) unit vectors in world coordinates.
        focal: The focal length, in pixels.

    Returns:
        (3, N) RGB.
    """
    colors = np.array([sky.zenith_color, sky.horizon_color, *weather.cloud_colors], np.float32)
    zenith, horizon, lit_cloud, shaded_cloud = colors[:, :, None]
    sin_elevation = np.abs(directions[2])
    cloud_distance = weather.cloud_frequency / (sin_elevation + 0.2)  # to a horizontal cloud plane, in tiles
    u = directions[0] * cloud_distance + 37 * sky.cloud_cover
    v = directions[1] * cloud_distance + 91 * sky.cloud_cover
    footprint = cloud_distance / focal
    detail = _sample_noise("clouds", 5.3 * v, 5.3 * u, 5.3 * footprint)
    density = _sample_noise("clouds", u, v, footprint) + 0.3 * detail + 0.8 * (sky.cloud_cover - 0.5)

    gradient = _lerp(zenith, horizon, np.exp(-4 * sin_elevation))
    cloud_color = _lerp(lit_cloud, shaded_cloud, 2 * density - 0.8 * detail)
    color = _lerp(gradient, cloud_color, 8 * density)
    return _lerp(color, horizon, 0.8 - 9 * sin_elevation)  # haze near the horizon


def apply_ground_cover(albedo: np.ndarray, scene: Scene, weather: Weather, gbuffer: GBuffer, focal: float) -> None:
    """Add multi-scale noise to terrain and rocks, and grass and snow where their slope is low.

    Args:
        albedo: (3, H, W) RGB, modified in place.
        scene: The source of the parts' classes.
        weather: The grass and snow parameters.
        gbuffer: The visible surfaces.
        focal: The focal length, in pixels.
    """
    class_ids = scene.mesh.class_ids[gbuffer.part_id]
    is_terrain = ((class_ids == CLASS_IDS["land"]) | (class_ids == CLASS_IDS["rock"])) & ~gbuffer.is_sky
    x, y, z = gbuffer.position[:, is_terrain]
    normal_z = gbuffer.normal[2][is_terrain]
    footprint = 2 * gbuffer.depth[is_terrain] / focal
    fine_noise, coarse_noise = (
        _sample_noise("leaves", (x + z / 2) / tile_size, (y + z) / tile_size, footprint / tile_size)
        for tile_size in (17, 190)
    )
    smooth_noise = _sample_noise("clouds", x / 47, (y + z) / 47, footprint / 47)
    boundary_noise = 0.3 * (fine_noise + coarse_noise) + 0.4 * smooth_noise

    soil = albedo[:, is_terrain] * (1 + 0.6 * fine_noise + coarse_noise + 0.5 * smooth_noise)
    grass = np.array(weather.grass_color, np.float32)[:, None] * (0.4 + 1.6 * soil.mean(0))
    snow = 0.86 + 0.12 * (fine_noise + soil)
    grass_weight = 10 * (normal_z - boundary_noise - weather.grass_min_normal_z)
    altitude_bias = ((z - weather.snow_altitude) / 40).clip(-2, 0.15)
    snow_weight = 25 * (normal_z + boundary_noise - 0.75 + altitude_bias)
    albedo[:, is_terrain] = _lerp(_lerp(soil, grass, grass_weight), snow, snow_weight)


def apply_water_reflections(
    color: np.ndarray, scene: Scene, sky: Sky, weather: Weather, gbuffer: GBuffer, focal: float
) -> None:
    """Blend rippled reflections of the sky, and of the shore's silhouette, into water pixels.

    Args:
        color: (3, H, W) RGB, modified in place.
        scene: The geometry that occludes reflected rays.
        sky: The reflected sky.
        weather: The cloud, shore and ripple parameters.
        gbuffer: The visible surfaces.
        focal: The focal length, in pixels.
    """
    is_water = (scene.mesh.class_ids[gbuffer.part_id] == CLASS_IDS["water"]) & ~gbuffer.is_sky
    origins = gbuffer.position[:, is_water]
    origins[2] += 0.01  # Prevents self-intersection.
    ripple = _sample_noise("leaves", origins[0] / 40, origins[1] / 14, gbuffer.depth[is_water] / focal / 14)
    directions = gbuffer.view_direction[:, is_water]
    directions[2] = np.abs(weather.ripple_amplitude * ripple - directions[2])

    grass_color, horizon_color = np.array([weather.grass_color, sky.horizon_color], np.float32)[:, :, None]
    shore_color = grass_color * 0.6 + 0.1 * horizon_color
    reflects_sky = scene.tracer.is_unoccluded(origins, 1000 * directions)
    reflection = np.where(reflects_sky, shade_cloudy_sky(sky, weather, directions, focal), shore_color)
    fresnel = 0.15 + 0.7 * (1 - directions[2]) ** 3
    color[:, is_water] = _lerp(color[:, is_water], reflection, fresnel)
