"""Trilinear texture sampling.

All textures and their mipmaps share one atlas, so a frame needs two `cv2.remap` calls. Each texture occupies a
horizontal strip, with its mip levels from left to right.
"""

import zlib
from functools import cache

import cv2
import numpy as np

from .noise import TEXTURE_SIZE
from .textures import TEXTURE_GENERATORS

_MIP_SIZES = TEXTURE_SIZE >> np.arange(TEXTURE_SIZE.bit_length())
_PADDED_MIP_SIZES = _MIP_SIZES + 2  # A wrapped border of one texel prevents bleeding between tiles.
_MIP_X_OFFSETS = np.cumsum(_PADDED_MIP_SIZES) - _PADDED_MIP_SIZES
_STRIP_HEIGHT = TEXTURE_SIZE + 2
# The operating system commits a strip's memory only when it is first written.
_ATLAS = np.zeros((len(TEXTURE_GENERATORS) * _STRIP_HEIGHT, _MIP_X_OFFSETS[-1] + 3, 4), np.uint8)


@cache
def _bake_texture(texture_id: int) -> None:
    """Generate the texture `texture_id`, seeded by its name, and write its mipmaps to the atlas."""
    name = list(TEXTURE_GENERATORS)[texture_id]
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    image = (TEXTURE_GENERATORS[name](rng).clip(0, 1) * 255).astype(np.uint8)
    strip = _ATLAS[texture_id * _STRIP_HEIGHT :]
    for size, x_offset in zip(_MIP_SIZES, _MIP_X_OFFSETS, strict=True):
        mip = cv2.resize(image, (int(size), int(size)), interpolation=cv2.INTER_AREA)
        strip[: size + 2, x_offset : x_offset + size + 2] = np.pad(mip, ((1, 1), (1, 1), (0, 0)), mode="wrap")


def sample_texture(texture_ids: np.ndarray | int, u: np.ndarray, v: np.ndarray, footprint: np.ndarray) -> np.ndarray:
    """Sample repeating textures with trilinear filtering.

    Args:
        texture_ids: Values of `TEXTURE_IDS`: one for all pixels, or (H, W).
        u: (H, W) float32 horizontal texture coordinates, in tiles.
        v: (H, W) float32 vertical texture coordinates, in tiles.
        footprint: (H, W) float32 filter widths, in tiles.

    Returns:
        (4, H, W) float32 in [0, 1]: RGB and tint weight.
    """
    id_counts = np.bincount(np.ravel(texture_ids).astype(np.intp))
    for texture_id in np.flatnonzero(id_counts).tolist():
        _bake_texture(texture_id)
    level_of_detail = np.log2((footprint * TEXTURE_SIZE).clip(1, TEXTURE_SIZE * 0.99))
    u, v = u - np.floor(u), v - np.floor(v)

    def sample_mip(level: np.ndarray) -> np.ndarray:
        size = _MIP_SIZES.astype(np.float32).take(level)
        x = u * size + _MIP_X_OFFSETS.astype(np.float32).take(level) + 0.5
        y = v * size + (texture_ids * _STRIP_HEIGHT + 0.5)
        return cv2.remap(_ATLAS, x, y, cv2.INTER_LINEAR)

    fine_level = level_of_detail.astype(np.intp)
    coarse_weight = level_of_detail - np.floor(level_of_detail)
    texels = cv2.blendLinear(sample_mip(fine_level), sample_mip(fine_level + 1), 1 - coarse_weight, coarse_weight)
    return np.stack(cv2.split(texels)) * np.float32(1 / 255)
