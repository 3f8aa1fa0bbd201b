"""Textures with the statistics of photographs and print. Their edges and shading are uncorrelated with depth."""

import colorsys
import string

import cv2
import numpy as np
from numpy.random import Generator

from .noise import TEXTURE_SIZE, U, V, generate_noise


def generate_image_texture(rng: Generator, style_index: int) -> np.ndarray:
    """Generate a pattern in a random palette, under power-law shading.

    Args:
        rng: The random generator.
        style_index: Selects the pattern, modulo the number of styles.

    Returns:
        (TEXTURE_SIZE, TEXTURE_SIZE, 4), with tint weight 0.
    """
    is_warm = rng.random(6) < 0.6
    hues = np.where(is_warm, rng.normal(0.1, 0.08, 6) % 1, rng.uniform(0, 0.7, 6))
    max_saturation = rng.uniform(0.3, 1)
    saturations, values = rng.uniform([0, 0.08], [max_saturation, 1], (6, 2)).T
    palette = np.array([colorsys.hsv_to_rgb(*hsv) for hsv in zip(hues, saturations, values, strict=True)])
    palette += (palette[0] - palette) * rng.uniform(0, 0.5)  # Reduces contrast.
    styles = [
        _generate_dead_leaves,
        _generate_marble,
        _generate_text,
        _generate_wallpaper,
        _generate_outlined_regions,
        _generate_dead_leaves,
        _generate_checkerboard,
        _generate_text,
    ]
    image = styles[style_index % len(styles)](rng, palette)
    shading: np.ndarray = 1 + rng.uniform(0, 0.16) * generate_noise(rng, rng.uniform(1, 2))
    rgb: np.ndarray = image * shading[..., None]
    tint_weight: np.ndarray = np.zeros_like(U)
    return np.dstack([rgb, tint_weight])


def generate_rough_texture(rng: Generator) -> np.ndarray:
    """Generate gravel, leaves, grass or bark from `rng`, as (TEXTURE_SIZE, TEXTURE_SIZE, 4) with tint weight 1."""
    palette = 1 - rng.uniform(0.3, 0.8) * rng.random((12, 1)) + rng.normal(0, 0.03, (12, 3))
    image = _generate_dead_leaves(rng, palette, max_radius=rng.uniform(5, 20), count=4000)
    grain: np.ndarray = 1 + 0.08 * generate_noise(rng, 1.3)
    rgb: np.ndarray = image * grain[..., None]
    tint_weight: np.ndarray = np.ones_like(U)
    return np.dstack([rgb, tint_weight])


def _generate_dead_leaves(rng: Generator, palette: np.ndarray, max_radius: float = 70, count: int = 2500) -> np.ndarray:
    """Generate a dead leaves image: `count` polygons with radii up to `max_radius` texels, of density radius ** -3."""
    image = np.full((TEXTURE_SIZE, TEXTURE_SIZE, 3), palette[0] * 160).astype(np.uint8)
    min_radius = max(max_radius / 16, 2)
    radii = rng.uniform(max_radius**-2, min_radius**-2, (count, 1)) ** -0.5

    # Vertices are complex numbers until they are translated.
    vertex_count = rng.choice([3, 4, 10, 10])
    regular_polygon = np.exp(2j * np.pi * np.arange(vertex_count) / vertex_count)
    outlines = regular_polygon * rng.uniform(0.75, 1.25, (count, vertex_count))
    elongation = rng.choice([1, 1, 1.5, 3])
    rotations = np.exp(2j * np.pi * rng.random((count, 1)))
    outlines = (outlines.real / elongation + 1j * outlines.imag * elongation) * radii * rotations
    polygons = np.dstack([outlines.real, outlines.imag]) + rng.uniform(0, TEXTURE_SIZE, (count, 1, 2))
    colors = 255 * rng.choice(palette, count) * rng.uniform(0.75, 1.1, (count, 1))

    # A polygon that crosses a border is repeated at the opposite border, so that the texture tiles.
    wrap_offsets = TEXTURE_SIZE * ((polygons.min(1) < 0).astype(int) - (polygons.max(1) > TEXTURE_SIZE))
    for polygon, color, (x, y) in zip(polygons.astype(np.int32), colors.tolist(), wrap_offsets.tolist(), strict=True):
        for offset in {(0, 0), (x, 0), (0, y), (x, y)}:
            cv2.fillPoly(image, [polygon], color, offset=offset)
    return cv2.blur(image, (2, 2)) / 255


def _generate_marble(rng: Generator, palette: np.ndarray) -> np.ndarray:
    """Generate stripes warped by noise, as in marble, wood grain and fur."""
    phase = 2 * np.pi * U * rng.integers(0, 12)
    phase += rng.uniform(1, 4) * generate_noise(rng, rng.uniform(1.6, 2.8))
    weight = (0.5 + rng.uniform(0.3, 2) * np.sin(phase)).clip(0, 1)[..., None]
    return palette[0] * weight + palette[1] * (1 - weight)


def _generate_outlined_regions(rng: Generator, palette: np.ndarray) -> np.ndarray:
    """Generate uniform regions with darker borders, as in maps and drawings."""
    binary_labels = generate_noise(rng, rng.uniform(2, 3)) > 0
    ternary_labels = np.digitize(generate_noise(rng, 2.4), [-0.5, 0.5])
    labels = binary_labels + 2 * ternary_labels
    is_border = (labels != np.roll(labels, (1, 1), (0, 1)))[..., None]
    return palette[labels] * np.where(is_border, rng.uniform(0.2, 1), 1)


def _generate_wallpaper(rng: Generator, palette: np.ndarray) -> np.ndarray:
    repeat_count = int(rng.choice([2, 4, 8]))
    motif = _generate_dead_leaves(rng, palette, max_radius=200, count=40)
    motif = cv2.resize(motif, (TEXTURE_SIZE // repeat_count,) * 2, interpolation=cv2.INTER_AREA)
    return np.tile(motif, (repeat_count, repeat_count, 1))


def _generate_checkerboard(rng: Generator, palette: np.ndarray) -> np.ndarray:
    """Generate a regular checkerboard or, with probability 0.5, an irregular mosaic."""
    column_count, row_count = rng.choice([2, 4, 8, 16], 2)
    if rng.random() < 0.5:
        return palette[((U * column_count).astype(int) + (V * row_count).astype(int)) % 2]
    return palette[_generate_mosaic_labels(rng)]


def _generate_mosaic_labels(rng: Generator) -> np.ndarray:
    """Generate (TEXTURE_SIZE, TEXTURE_SIZE) palette indices that are constant on the cells of an irregular grid."""
    rows, columns = np.cumsum(rng.random((2, TEXTURE_SIZE)) < 0.04, axis=1)
    return rng.integers(0, 6, (TEXTURE_SIZE, TEXTURE_SIZE))[rows[:, None], columns]


def _generate_text(rng: Generator, palette: np.ndarray) -> np.ndarray:
    """Generate lines of random letters over a faded mosaic, as on packaging and posters."""
    white_weight = rng.uniform(0.2, 1)
    background = 0.92 * white_weight + (1 - white_weight) * palette[_generate_mosaic_labels(rng)]
    image = (255 * background).astype(np.uint8)
    alphabet = list(string.ascii_letters + 10 * " ")
    y = 0
    while True:
        line_height = int(rng.choice([8, 8, 12, 20, 44]))
        y += line_height
        if y >= TEXTURE_SIZE:
            return image[::-1] / 255  # Texture rows increase upwards.
        text = "".join(rng.choice(alphabet, 400 // line_height))
        color = (rng.choice(palette) * rng.uniform(40, 220)).tolist()
        origin = (int(rng.integers(40)), y)
        font_scale, thickness = line_height / 36, 1 + line_height // 14
        cv2.putText(image, text, origin, cv2.FONT_HERSHEY_SIMPLEX, font_scale, color, thickness, cv2.LINE_AA)
