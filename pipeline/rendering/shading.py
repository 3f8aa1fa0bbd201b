"""Deferred shading. Colors are encoded with a gamma of 2, and lighting is computed in linear space."""

import cv2
import numpy as np

from .atlas import sample_texture
from .gbuffer import GBuffer
from .illumination import compute_illumination
from .materials import Color
from .outdoor_shading import apply_ground_cover, apply_water_reflections, shade_cloudy_sky
from .scene import Scene, Sky
from .textures import TEXTURE_IDS
from .vectors import dot


def shade_image(scene: Scene, gbuffer: GBuffer, focal: float) -> np.ndarray:
    """Shade the visible surfaces and post-process the result.

    Args:
        scene: The materials, lighting and occluding geometry.
        gbuffer: The visible surfaces.
        focal: The focal length in pixels, which sets the texture filter width.

    Returns:
        (H, W, 3) uint8 RGB.
    """
    sky, camera_effects = scene.lighting.sky, scene.lighting.camera_effects
    material = scene.mesh.material_table.take(gbuffer.part_id, axis=1, mode="wrap")
    tint = material[:3]
    texture_ids, tiles_per_metre, gloss, emission = material[3:]
    n_dot_v = np.maximum(-dot(gbuffer.normal, gbuffer.view_direction), 0.01)

    # At grazing angles a pixel's footprint is an ellipse. A width between its two axes balances blur and aliasing.
    footprint = gbuffer.depth * tiles_per_metre / (focal * n_dot_v**0.65)
    texels = sample_texture(texture_ids, gbuffer.uv[0], gbuffer.uv[1], footprint)
    albedo = texels[:3] * (1 + texels[3] * (tint - 1))
    if sky and sky.weather:
        apply_ground_cover(albedo, scene, sky.weather, gbuffer, focal)

    radiance = _compute_radiance(scene, gbuffer, albedo, gloss, emission, n_dot_v)
    # Tone mapping compresses highlights instead of clipping them. The outer square root is the gamma encoding.
    color = np.sqrt(radiance * 1.15 / np.sqrt(1 + 0.7 * radiance * radiance))
    if sky:
        _apply_atmosphere(color, scene, sky, gbuffer, focal)
    rgb = _antialias_edges(cv2.convertScaleAbs(cv2.merge(list(color)), alpha=255))
    return camera_effects.process_image(rgb, gbuffer.depth) if camera_effects else rgb


def _compute_radiance(
    scene: Scene, gbuffer: GBuffer, albedo: np.ndarray, gloss: np.ndarray, emission: np.ndarray, n_dot_v: np.ndarray
) -> np.ndarray:
    """Return linear radiance, (3, H, W): the sum of Lambertian, Phong specular and Fresnel terms."""
    direct_color = _broadcast_color(scene.lighting.direct_color)
    ambient_color = _broadcast_color(scene.lighting.ambient_color)
    direct, ambient, to_light = compute_illumination(scene, gbuffer)
    n_dot_l = dot(gbuffer.normal, to_light)
    # Ambient light is stronger from above and from the light's direction, which preserves shape cues in shadow.
    ambient *= 0.88 + 0.12 * gbuffer.normal[2] + 0.2 * n_dot_l
    irradiance = direct_color * (direct * np.maximum(n_dot_l, 0)) + ambient_color * ambient + emission

    reflection = gbuffer.view_direction + 2 * n_dot_v * gbuffer.normal
    specular = np.maximum(dot(reflection, to_light), 0.5) ** 40 * direct * 0.5
    fresnel = 0.04 + 0.45 * np.square(np.square(1 - n_dot_v))
    ambient_specular = fresnel * ambient * (0.3 + (reflection[2] * 4).clip(0, 0.7))
    return albedo * albedo * irradiance + gloss * specular + ambient_color * (gloss * ambient_specular)


def _apply_atmosphere(color: np.ndarray, scene: Scene, sky: Sky, gbuffer: GBuffer, focal: float) -> None:
    """Add water reflections, haze and the sky to `color`, (3, H, W), in place."""
    if sky.weather:
        apply_water_reflections(color, scene, sky, sky.weather, gbuffer, focal)
    haze_opacity = 1 - np.exp(gbuffer.depth / -sky.visibility)
    color += (_broadcast_color(sky.horizon_color) - color) * haze_opacity
    if sky.weather:
        color[:, gbuffer.is_sky] = shade_cloudy_sky(sky, sky.weather, gbuffer.view_direction[:, gbuffer.is_sky], focal)
    else:
        np.copyto(color, _shade_simple_sky(sky, gbuffer.view_direction, focal), where=gbuffer.is_sky)


def _broadcast_color(color: Color) -> np.ndarray:
    """Return `color` as (3, 1, 1) float32."""
    return np.array(color, np.float32)[:, None, None]


def _shade_simple_sky(sky: Sky, directions: np.ndarray, focal: float) -> np.ndarray:
    """Return the colors of a gradient with one cloud layer, along the unit `directions`, (3, H, W)."""
    zenith, horizon = _broadcast_color(sky.zenith_color), _broadcast_color(sky.horizon_color)
    sin_elevation = np.maximum(directions[2], 0)
    gradient = zenith + (horizon - zenith) * np.exp(-5 * sin_elevation)
    cloud_distance = 0.2 / (sin_elevation + 0.15)  # to a horizontal cloud plane, in tiles
    u = directions[0] * cloud_distance + 37 * sky.cloud_cover
    v = directions[1] * cloud_distance
    density = sample_texture(TEXTURE_IDS["clouds"], u, v, cloud_distance / focal)[0]
    cloud_color = 1.08 - 0.2 * density
    cloud_opacity = (3 * (density + sky.cloud_cover - 1.05)).clip(0, 1)
    return gradient + (cloud_color - gradient) * cloud_opacity


def _antialias_edges(rgb: np.ndarray) -> np.ndarray:
    """Reduce the aliasing of one sample per pixel in `rgb`, (H, W, 3) uint8, by blurring along edge tangents."""
    gray = cv2.GaussianBlur(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32), (5, 5), 1.0)
    dx, dy = cv2.Sobel(gray, cv2.CV_32F, 1, 0), cv2.Sobel(gray, cv2.CV_32F, 0, 1)
    # The constant suppresses the blur at weak gradients, which come from textures that are already filtered.
    tangent_scale = 1.3 / (np.sqrt(dx * dx + dy * dy) + 20)
    rows, columns = np.indices(gray.shape, np.float32)
    forward, backward = (
        cv2.remap(rgb, columns - dy * scale, rows + dx * scale, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        for scale in (tangent_scale, -tangent_scale)
    )
    tangent_mean = cv2.addWeighted(forward, 0.5, backward, 0.5, 0)
    return cv2.GaussianBlur(cv2.addWeighted(tangent_mean, 0.65, rgb, 0.35, 0), (3, 3), 0.42)
