"""Tileable procedural textures.

A texture is (TEXTURE_SIZE, TEXTURE_SIZE, 4): RGB, and the weight with which the material's color tints it. On a wall,
the row index increases upwards.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator

from .image_textures import generate_image_texture, generate_rough_texture
from .noise import TEXTURE_SIZE, U, V, generate_noise

# The atlas holds at most 126 textures, since cv2.remap is limited to 32,767 rows.
PAINTING_TEXTURE_COUNT = 8
IMAGE_TEXTURE_COUNT = 80
ROUGH_TEXTURE_COUNT = 16
FACADE_BAY_COUNT = 4  # windows per facade tile, in each direction


def _make_tintable(luminance: np.ndarray) -> np.ndarray:
    """Return a gray texture of the given `luminance`, with tint weight 1."""
    return np.stack([luminance, luminance, luminance, np.ones_like(luminance)], axis=-1)


def _generate_mottled(rng: Generator, exponent: float, contrast: float, anisotropy: float = 1.0) -> np.ndarray:
    return _make_tintable(1 - 1.6 * contrast + contrast * generate_noise(rng, exponent, anisotropy))


def _generate_bricks(
    rng: Generator, columns: int, rows: int, stagger: float, joint: float, variation: float, grain: float
) -> np.ndarray:
    """Generate a brick, plank or tile pattern.

    Args:
        rng: The random generator.
        columns: The number of cells along u.
        rows: The number of cells along v.
        stagger: The offset between consecutive rows, in cells.
        joint: The luminance of the lines between cells.
        variation: The range of the cells' luminance.
        grain: The standard deviation of the noise within cells.
    """
    v = V * rows
    row = v.astype(int)
    u = (U * columns + row * stagger) % columns
    luminance = 1 - variation * rng.random((rows, columns))[row, u.astype(int)]
    luminance *= 0.94 + grain * generate_noise(rng, 1.1, rows / columns)
    is_joint = (u % 1 < 1.5 * columns / TEXTURE_SIZE) | (v % 1 < 1.5 * rows / TEXTURE_SIZE)
    return _make_tintable(np.where(is_joint, joint, luminance))


def _generate_stripes(rng: Generator, crossed: bool) -> np.ndarray:
    stripe_luminance = rng.uniform(0.55, 1, 8)
    vertical = stripe_luminance[(U * 16).astype(int) % 8]
    horizontal = stripe_luminance[(V * 16).astype(int) % 8]
    return _make_tintable(vertical * horizontal if crossed else vertical)


def _generate_ornament(rng: Generator) -> np.ndarray:
    """Generate a rug pattern: quantized noise, mirrored in u and v."""
    indices = np.arange(TEXTURE_SIZE)
    mirrored = np.minimum(indices, indices[::-1])
    level = np.digitize(generate_noise(rng, 2.2)[mirrored][:, mirrored], [-0.9, -0.3, 0.4, 0.9])
    palette = np.array([[0.25, 0.22, 0.25, 0], [1, 1, 1, 1], [0.7, 0.7, 0.7, 1], [0.8, 0.75, 0.62, 0], [1, 1, 1, 1]])
    return palette[level]


def _generate_painting(rng: Generator) -> np.ndarray:
    """Generate color regions with multi-scale detail, which approximate a photograph."""
    level = np.digitize(generate_noise(rng, 2.0, 2), [-1.2, -0.5, 0.1, 0.6, 1.3])
    palette = _sample_natural_colors(rng, 6)
    detail = 1 + 0.13 * generate_noise(rng, 1.2)
    return np.dstack([palette[level] * detail[..., None], np.zeros_like(U)])


def _sample_natural_colors(rng: Generator, count: int) -> np.ndarray:
    """Sample (count, 3) colors that vary most in luminance, then along blue-orange, and least along green-magenta."""
    orange = rng.normal(0.04, 0.13, (count, 1))
    green = rng.normal(0.01, 0.035, (count, 1))
    luminance = rng.uniform(0.25, 0.8, (count, 1))
    return luminance + orange * [1, 0.1, -1] + green * [-1, 1, -1]


def _generate_window_view(rng: Generator) -> np.ndarray:
    """Generate treetops under a pale sky."""
    is_tree = (0.42 + 0.09 * generate_noise(rng, 1.6) > V)[..., None]
    leaves = (1 + 0.2 * generate_noise(rng, 1.0))[..., None] * [0.46, 0.54, 0.4, 1]
    return np.where(is_tree, leaves, [0.85, 0.92, 1, 1])


def _generate_book_spines(rng: Generator) -> np.ndarray:
    book_index = np.cumsum(rng.random(TEXTURE_SIZE) < 0.14)[(U * TEXTURE_SIZE).astype(int)]
    colors = _sample_natural_colors(rng, TEXTURE_SIZE)[book_index]
    is_title = (np.abs(V - rng.uniform(0.3, 0.6, TEXTURE_SIZE)[book_index]) < 0.06)[..., None]
    is_above_book = (rng.uniform(0.7, 1.05, TEXTURE_SIZE)[book_index] < V)[..., None]
    return np.dstack([np.where(is_above_book, 0.08, colors + 0.2 * is_title), np.zeros_like(U)])


def _generate_facade(rng: Generator, window_width: float, window_height: float, brick: bool = False) -> np.ndarray:
    """Generate a wall with framed windows, whose `window_width` and `window_height` are fractions of a bay."""
    if brick:
        texture = _generate_bricks(rng, columns=32, rows=64, stagger=0.5, joint=0.85, variation=0.3, grain=0.04)
    else:
        texture = _generate_mottled(rng, exponent=1.3, contrast=0.035)
    u, v = U * FACADE_BAY_COUNT, V * FACADE_BAY_COUNT
    center_distance = np.abs(u % 1 - 0.5)
    inset = np.minimum(window_width / 2 - center_distance, window_height / 2 - np.abs(v % 1 - 0.55))
    window_luminance = rng.uniform(0.1, 0.38, (FACADE_BAY_COUNT, FACADE_BAY_COUNT))
    luminance = window_luminance[v.astype(int), u.astype(int)] + 0.05 * generate_noise(rng, 2)
    luminance *= np.where(v % 1 > 0.49 + window_height / 2, 0.5, 1)  # the lintel's shadow
    texture[inset > -0.03] = (0.88, 0.87, 0.84, 0)  # the frame
    is_glass = (inset > 0) & (center_distance > 0.012)
    texture[is_glass] = luminance[is_glass][:, None] * [0.9, 1, 1.15, 0]
    return texture


# Each name seeds its texture, so renaming one changes the rendered pixels.
TEXTURE_GENERATORS: dict[str, Callable[[Generator], np.ndarray]] = {
    "plain": partial(_generate_mottled, exponent=1.8, contrast=0.012),
    "fabric": partial(_generate_mottled, exponent=0.8, contrast=0.06),
    "creased": partial(_generate_mottled, exponent=2.2, contrast=0.06, anisotropy=2),
    "stone": partial(_generate_mottled, exponent=1.1, contrast=0.08),
    "leaves": partial(_generate_mottled, exponent=0.9, contrast=0.21),
    "clouds": partial(_generate_mottled, exponent=1.9, contrast=0.2),
    "wood": partial(_generate_mottled, exponent=1.2, contrast=0.07, anisotropy=12),
    "planks": partial(_generate_bricks, columns=2, rows=16, stagger=0.37, joint=0.55, variation=0.22, grain=0.05),
    "tiles": partial(_generate_bricks, columns=4, rows=4, stagger=0, joint=0.6, variation=0.08, grain=0.025),
    "bricks": partial(_generate_bricks, columns=6, rows=16, stagger=0.5, joint=0.6, variation=0.28, grain=0.05),
    "slats": partial(_generate_bricks, columns=1, rows=16, stagger=0, joint=0.35, variation=0.05, grain=0.01),
    "stripes": partial(_generate_stripes, crossed=False),
    "plaid": partial(_generate_stripes, crossed=True),
    "ornament": _generate_ornament,
    "books": _generate_book_spines,
    "outdoors": _generate_window_view,
    **{f"painting{index}": _generate_painting for index in range(PAINTING_TEXTURE_COUNT)},
    "facade0": partial(_generate_facade, window_width=0.36, window_height=0.5),
    "facade1": partial(_generate_facade, window_width=0.42, window_height=0.46, brick=True),
    "facade2": partial(_generate_facade, window_width=0.62, window_height=0.42),
    "facade3": partial(_generate_facade, window_width=0.88, window_height=0.6),
    **{f"print{index}": partial(generate_image_texture, style_index=index) for index in range(IMAGE_TEXTURE_COUNT)},
    **{f"litter{index}": generate_rough_texture for index in range(ROUGH_TEXTURE_COUNT)},
}
TEXTURE_IDS = {name: index for index, name in enumerate(TEXTURE_GENERATORS)}
