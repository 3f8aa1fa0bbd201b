"""Soft shadows and ambient occlusion by interleaved sampling.

Each pixel casts one shadow ray and one ambient occlusion ray. The sample directions repeat in a small tile, so a box
filter of the tile's size averages every direction once. This gives noise-free soft lighting for two rays per pixel.
"""

from functools import lru_cache

import numpy as np

from .gbuffer import GBuffer
from .scene import Scene
from .vectors import dot, normalize

_SHADOW_TILE_SIZE = 3  # pixels
_OCCLUSION_TILE_SIZE = 7
_RAY_BIAS = 0.004  # offset of ray origins along the normal, in metres, which prevents self-intersection


def compute_illumination(scene: Scene, gbuffer: GBuffer) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the light that reaches each pixel's surface.

    Args:
        scene: The occluding geometry and the light.
        gbuffer: The visible surfaces.

    Returns:
        The direct and the ambient attenuation, each (H, W) in [0, 1], and unit vectors to the light, (3, H, W).
    """
    lighting, size = scene.lighting, gbuffer.depth.shape
    origins = gbuffer.position + gbuffer.normal * _RAY_BIAS
    neighbor_masks = _compute_neighbor_masks(gbuffer)

    to_light = np.array(lighting.position, np.float32)[:, None, None] - origins
    shadow_rays = to_light + lighting.radius * _make_sample_directions(_SHADOW_TILE_SIZE, size)
    is_lit = scene.tracer.is_unoccluded(origins, shadow_rays)
    falloff = 1 + dot(to_light, to_light) / lighting.falloff_distance**2
    direct = _apply_box_filter(is_lit, neighbor_masks, _SHADOW_TILE_SIZE) / falloff

    # A normal plus a uniform unit vector is cosine-distributed. Its varying length down-weights distant occluders.
    occlusion_directions = gbuffer.normal + _make_sample_directions(_OCCLUSION_TILE_SIZE, size)
    is_unoccluded = scene.tracer.is_unoccluded(origins, occlusion_directions * (lighting.occlusion_radius / 2))
    visibility = _apply_box_filter(is_unoccluded, neighbor_masks, _OCCLUSION_TILE_SIZE)
    ambient = 0.22 + 0.78 * visibility  # The constant approximates light reflected by occluders.
    return direct, ambient, normalize(to_light, axis=0)


@lru_cache(maxsize=8)
def _make_sample_directions(tile_size: int, size: tuple[int, int]) -> np.ndarray:
    """Return (3, H, W) unit vectors that form a Fibonacci sphere in any square window of `tile_size` pixels."""
    sample_count = tile_size**2
    index = np.random.default_rng(0).permutation(sample_count).reshape(tile_size, tile_size)
    z = 1 - (2 * index + 1) / sample_count
    azimuth = index * np.pi * (3 - np.sqrt(5))
    radius = np.sqrt(1 - z**2)
    tile = np.stack([radius * np.cos(azimuth), radius * np.sin(azimuth), z], dtype=np.float32)
    rows, columns = np.arange(size[0])[:, None], np.arange(size[1])
    return np.ascontiguousarray(tile[:, rows % tile_size, columns % tile_size])


def _compute_neighbor_masks(gbuffer: GBuffer) -> list[tuple[int, np.ndarray]]:
    """Return (stride, mask) for vertical and then horizontal neighbors in the flattened image.

    A mask is 1 at index i if pixels i and i + stride lie on the same smooth surface, and otherwise 0.
    """
    width = gbuffer.depth.shape[1]
    part_id, depth, normal = gbuffer.part_id.ravel(), gbuffer.depth.ravel(), gbuffer.normal.reshape(3, -1)

    def compute_mask(stride: int) -> np.ndarray:
        same_part = part_id[stride:] == part_id[:-stride]
        similar_depth = np.abs(depth[stride:] - depth[:-stride]) < 0.01 * depth[stride:]
        similar_normal = dot(normal[:, stride:], normal[:, :-stride]) > 0.6
        return ((same_part | similar_depth) & similar_normal).astype(np.float32)

    horizontal_mask = compute_mask(1)
    horizontal_mask[width - 1 :: width] = 0  # The last pixel of a row is not adjacent to the first of the next.
    return [(width, compute_mask(width)), (1, horizontal_mask)]


def _apply_box_filter(
    samples: np.ndarray, neighbor_masks: list[tuple[int, np.ndarray]], kernel_size: int
) -> np.ndarray:
    """Average `samples`, (H, W), with a separable box of odd `kernel_size` that stops at zeros of `neighbor_masks`."""
    sums = np.stack([samples.ravel(), np.ones(samples.size, np.float32)])  # values and weights
    for stride, mask in neighbor_masks:
        source = sums.copy()
        connected = mask  # 1 at index i if all pixels from i to i + offset are connected
        for offset in range(stride, stride * (kernel_size // 2 + 1), stride):
            sums[:, offset:] += source[:, :-offset] * connected
            sums[:, :-offset] += source[:, offset:] * connected
            connected = connected[:-stride] * mask[offset:]
    return (sums[0] / sums[1]).reshape(samples.shape)
