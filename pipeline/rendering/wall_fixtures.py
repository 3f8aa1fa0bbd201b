"""Wall-mounted objects. They use the local coordinates of furniture, with the wall at y = -depth / 2."""

from .builder import MeshBuilder
from .clutter import scatter_clutter
from .materials import (
    BLACK,
    STEEL,
    WHITE,
    Material,
    sample_cloth,
    sample_color,
    sample_painting,
    sample_veneer,
    sample_wood,
)
from .primitives import BOX, COARSE_SPHERE, PLEATED_QUAD, WALL_QUAD


def add_door(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a closed panel door to `builder`, in a box of `width`, `depth` and `height` metres."""
    rng = builder.rng
    wall_y = -depth / 2
    material = rng.choice([WHITE, sample_wood(rng)])
    _add_frame(builder, width, height, wall_y, 0.07, rng.choice([WHITE, material]), has_bottom=False)
    builder.add_part(BOX, (0, wall_y, 0.01), (width - 0.15, 0.02, height - 0.09), material)
    for x in (-width * 0.19, width * 0.19):
        for z, panel_height in ((0.2, 0.65), (1.0, 0.8)):
            builder.add_part(BOX, (x, wall_y, z), (width * 0.26, 0.045, panel_height), material)
    builder.add_part(COARSE_SPHERE, (width / 2 - 0.13, wall_y + 0.05, 0.95), (0.06, 0.06, 0.06), STEEL)  # knob


def add_window(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add an opaque, emissive window to `builder`, in a box of `width`, `depth` and `height` metres."""
    rng = builder.rng
    wall_y = -depth / 2
    tint = sample_color(rng, (0.5, 0.62), (0, 0.15), (0.9, 1))
    texture = rng.choice(["outdoors", "outdoors", "plain", "slats"])
    pane = Material(tint, texture, tile_size=0, emission=rng.uniform(0.8, 2.5))
    builder.add_part(WALL_QUAD, (0, wall_y + 0.005, 0), (width - 0.3, 0, height - 0.1), pane)
    _add_frame(builder, width - 0.25, height - 0.1, wall_y, 0.06, WHITE)
    builder.add_part(BOX, (0, wall_y, 0), (0.05, 0.06, height - 0.11), WHITE)  # vertical bar
    horizontal_bar_z = height * rng.uniform(0.4, 0.7)
    builder.add_part(BOX, (0, wall_y, horizontal_bar_z), (width - 0.3, 0.05, 0.035), WHITE)
    builder.add_part(BOX, (0, wall_y + 0.04, -0.03), (width - 0.2, 0.1, 0.03), WHITE)  # sill
    if rng.random() < 0.65:
        _add_curtains(builder, width, height, wall_y)


def add_framed_picture(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a framed picture to `builder`, in a box of `width`, `depth` and `height` metres."""
    rng = builder.rng
    wall_y = -depth / 2
    margin = rng.choice([0.03, 0.08])
    _add_frame(builder, width, height, wall_y, 0.025, rng.choice([BLACK, sample_veneer(rng)]))
    builder.add_part(WALL_QUAD, (0, wall_y + 0.008, 0), (width, 0, height), WHITE)
    picture_size = (width - 2 * margin, 0, height - 2 * margin)
    builder.add_part(WALL_QUAD, (0, wall_y + 0.01, margin), picture_size, sample_painting(rng))


def add_wall_shelves(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add shelves with clutter to `builder`, in a box of `width`, `depth` and `height` metres."""
    material = sample_veneer(builder.rng)
    spacing, thickness = 0.35, 0.03
    for index in range(round(height / spacing)):
        z = index * spacing
        builder.add_part(BOX, (0, 0, z), (width, depth, thickness), material)
        scatter_clutter(builder, (0, 0, z + thickness), width, depth, allow_tall=False)


def _add_curtains(builder: MeshBuilder, window_width: float, window_height: float, wall_y: float) -> None:
    rng = builder.rng
    cloth = sample_cloth(rng)._replace(emission=0.15)
    width = window_width * rng.uniform(0.18, 0.33)
    length_below_sill = rng.choice([0.15, 0.75])
    size = (width, 0.06, window_height + length_below_sill - 0.02)
    with builder.push_group("curtain"):
        builder.add_part(BOX, (0, wall_y + 0.1, window_height - 0.02), (window_width, 0.025, 0.025), BLACK)  # rail
        for side in (-1, 1):
            position = (side * (window_width - width) / 2, wall_y + 0.12, -length_below_sill)
            builder.add_part(PLEATED_QUAD, position, size, cloth)


def _add_frame(
    builder: MeshBuilder,
    width: float,
    height: float,
    y: float,
    bar_width: float,
    material: Material,
    has_bottom: bool = True,
) -> None:
    for side in (-1, 1):
        builder.add_part(BOX, (side * (width - bar_width) / 2, y, 0), (bar_width, 0.05, height), material)
    top_z = height - bar_width
    for z in (0, top_z) if has_bottom else (top_z,):
        builder.add_part(BOX, (0, y, z), (width - 2 * bar_width, 0.05, bar_width), material)
