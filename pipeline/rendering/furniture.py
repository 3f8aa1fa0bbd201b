"""Furniture. Each item is centered on the builder's local origin in x and y, stands on z = 0, and faces +y."""

import math

from .builder import MeshBuilder
from .clutter import add_lamp, add_monitor, add_potted_plant, scatter_clutter
from .materials import (
    BLACK,
    STEEL,
    WHITE,
    Material,
    sample_cloth,
    sample_muted_color,
    sample_plastic,
    sample_veneer,
    sample_wall_paint,
)
from .primitives import BOX, CYLINDER, POT, ROD, ROUNDED_BOX, WALL_QUAD


def add_bed(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a bed to `builder`, in a box of `width`, `depth` and `height` metres."""
    rng = builder.rng
    frame, duvet = sample_veneer(rng), sample_cloth(rng)
    sheet = Material((0.93, 0.92, 0.9), "creased")
    builder.add_part(BOX, (0, 0.03 - depth / 2, 0), (width, 0.06, height), frame)  # headboard
    builder.add_part(BOX, (0, -0.06, 0), (width - 0.2, depth - 0.2, 0.32), frame)
    builder.add_part(ROUNDED_BOX, (0, 0, 0.28), (width - 0.06, depth - 0.06, 0.28), sheet)
    builder.add_part(ROUNDED_BOX, (0, 0.27, 0.15), (width + 0.06, depth - 0.48, 0.46), duvet)
    blanket = sample_cloth(rng)
    builder.add_part(ROUNDED_BOX, (0, depth * 0.25, 0.22), (width + 0.1, 0.55, 0.41), blanket, yaw=rng.gauss(0, 0.04))
    for x in (-width / 4, width / 4) if width > 1.2 else (0,):
        pillow, tilt = rng.choice([sheet, duvet]), -rng.uniform(0.7, 1.3)
        builder.add_part(ROUNDED_BOX, (x, 0.52 - depth / 2, 0.58), (0.62, 0.17, 0.45), pillow, tilt=tilt)


def add_sofa(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a sofa or armchair to `builder`, in a box of `width`, `depth` and `height` metres."""
    rng = builder.rng
    cloth = sample_cloth(rng)
    _add_legs(builder, width - 0.1, depth - 0.1, 0.1, BLACK)
    builder.add_part(BOX, (0, 0, 0.08), (width - 0.12, depth - 0.12, 0.24), cloth)  # base
    builder.add_part(ROUNDED_BOX, (0, 0.1 - depth / 2, 0.1), (width - 0.05, 0.2, height - 0.16), cloth)  # backrest
    for side in (-1, 1):
        builder.add_part(ROUNDED_BOX, (side * (width / 2 - 0.11), 0, 0.06), (0.22, depth, 0.57), cloth)  # armrest
        if rng.random() < 0.6:
            position = (side * (width / 2 - 0.42), 0.08, 0.46)
            pillow, yaw = sample_cloth(rng), side * rng.uniform(0, 0.6)
            builder.add_part(ROUNDED_BOX, position, (0.4, 0.13, 0.38), pillow, yaw, tilt=-0.4)
    seat_count = max(1, round((width - 0.4) / 0.65))
    seat_width = (width - 0.36) / seat_count
    for index in range(seat_count):
        x = (index - (seat_count - 1) / 2) * seat_width
        builder.add_part(ROUNDED_BOX, (x, 0.08, 0.29), (seat_width + 0.02, depth - 0.16, 0.18), cloth)
        back_cushion_size = (seat_width + 0.02, 0.2, height - 0.4)
        builder.add_part(ROUNDED_BOX, (x, 0.3 - depth / 2, 0.42), back_cushion_size, cloth, tilt=-0.2)


def add_chair(
    builder: MeshBuilder, width: float, depth: float, height: float, material: Material | None = None
) -> None:
    """Add a chair of `material` (default: random) to `builder`, in a box of `width`, `depth` and `height` metres."""
    material = material or sample_veneer(builder.rng)
    _add_legs(builder, width, depth, 0.43, material, thickness=0.035)
    builder.add_part(BOX, (0, 0, 0.43), (width, depth, 0.04), material)  # seat
    for x in (0.02 - width / 2, width / 2 - 0.02):
        builder.add_part(BOX, (x, 0.02 - depth / 2, 0.45), (0.035, 0.035, height - 0.45), material, tilt=-0.1)
    for z, rail_height in ((0.6, 0.05), (height - 0.15, 0.14)):
        y = 0.065 - depth / 2 - z * 0.1
        builder.add_part(BOX, (0, y, z), (width - 0.04, 0.02, rail_height), material, tilt=-0.1)


def add_table(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add an oval or rectangular table of `width`, `depth` and `height` metres to `builder`, with clutter on top."""
    rng = builder.rng
    material = sample_veneer(rng)
    if rng.random() < 0.25:
        builder.add_part(CYLINDER, (0, 0, height - 0.04), (width, depth, 0.04), material)
        builder.add_part(ROD, (0, 0, 0), (0.1, 0.1, height - 0.02), material)
        builder.add_part(CYLINDER, (0, 0, 0), (depth * 0.6, depth * 0.6, 0.04), material)
    else:
        builder.add_part(BOX, (0, 0, height - 0.04), (width, depth, 0.04), material)
        builder.add_part(BOX, (0, 0, height - 0.11), (width - 0.12, depth - 0.12, 0.08), material)
        _add_legs(builder, width - 0.08, depth - 0.08, height - 0.03, rng.choice([material, material, BLACK]))
    scatter_clutter(builder, (0, 0, height), width * 0.75, depth * 0.7, allow_tall=False)


def add_dining_set(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a table and four chairs to `builder`, in a box of `width`, `depth` and `height` metres."""
    rng = builder.rng
    add_table(builder, width, depth - 0.7, 0.75)
    chair_material = sample_veneer(rng)
    for x in (-width / 4, width / 4):
        for side in (-1, 1):
            y = side * (depth / 2 - rng.uniform(0.25, 0.4))
            yaw = math.pi * (side > 0) + rng.gauss(0, 0.2)
            with builder.push_group("chair", (x, y, 0), yaw):
                add_chair(builder, 0.42, 0.42, height, chair_material)


def add_desk(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a desk, monitor and office chair to `builder`, in a box of `width`, `depth` and `height` metres."""
    rng = builder.rng
    material = sample_veneer(rng)
    y = 0.33 - depth / 2
    builder.add_part(BOX, (0, y, 0.71), (width, 0.66, 0.035), material)  # top
    builder.add_part(BOX, (0.03 - width / 2, y, 0), (0.03, 0.6, 0.71), material)  # side panel
    with builder.push_group(None, (width / 2 - 0.22, y, 0)):
        _add_cabinet_body(builder, 0.4, 0.58, 0.71, material, row_count=3)
    add_monitor(builder, (0, y - 0.12, 0.745), width=0.52)
    scatter_clutter(builder, (0, y + 0.15, 0.745), width, 0.3, allow_tall=False)

    cloth = sample_cloth(rng)
    with builder.push_group("chair", (-0.15, depth / 2 - 0.3, 0), yaw=math.pi + rng.gauss(0, 0.6)):
        for leg_index in range(5):
            builder.add_part(BOX, (0, 0, 0.1), (0.04, 0.03, 0.3), BLACK, yaw=leg_index * math.tau / 5, tilt=1.8)
        builder.add_part(ROD, (0, 0, 0.08), (0.05, 0.05, 0.4), STEEL)
        builder.add_part(ROUNDED_BOX, (0, 0, 0.43), (0.48, 0.46, 0.09), cloth)  # seat
        builder.add_part(ROUNDED_BOX, (0, -0.2, 0.52), (0.44, 0.07, height - 0.6), cloth, tilt=-0.1)  # backrest


def add_cabinet(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a nightstand, dresser or wardrobe of `width`, `depth` and `height` metres to `builder`, with clutter."""
    rng = builder.rng
    row_count = 1 if height > 1.4 else rng.choice([1, round(height / 0.24)])
    _add_cabinet_body(builder, width, depth, height, sample_veneer(rng), row_count)
    scatter_clutter(builder, (0, 0, height), width, depth, allow_tall=height < 1.4)


def add_television(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a television on a low cabinet to `builder`, in a box of `width`, `depth` and `height` metres."""
    _add_cabinet_body(builder, width, depth, 0.5, sample_veneer(builder.rng), row_count=2)
    add_monitor(builder, (0, 0, 0.5), width=min(width, (height - 0.6) / 0.6))


def add_bookcase(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a bookcase of `width`, `depth` and `height` metres to `builder`, with books and clutter."""
    rng = builder.rng
    material = sample_veneer(rng)
    books = Material((1, 1, 1), "books", tile_size=0)
    builder.add_part(BOX, (0, 0.01 - depth / 2, 0), (width - 0.02, 0.015, height - 0.01), material)  # back panel
    for side in (-1, 1):
        builder.add_part(BOX, (side * (width / 2 - 0.012), 0, 0), (0.025, depth, height), material)
    shelf_count = round(height / 0.36)
    inner_width = width - 0.06
    for index in range(shelf_count + 1):
        z = 0.05 + index * (height - 0.08) / shelf_count
        builder.add_part(BOX, (0, 0, z), (width - 0.04, depth - 0.01, 0.025), material)
        if index < shelf_count and rng.random() < 0.65:
            row_width = rng.uniform(0.5, 1) * inner_width
            x = rng.choice([-1, 1]) * (inner_width - row_width) / 2
            size = (row_width, depth * 0.7, rng.uniform(0.2, 0.27))
            with builder.push_group("clutter"):
                builder.add_part(BOX, (x, 0, z + 0.025), size, books, yaw=rng.choice([0, math.pi]))
        else:
            scatter_clutter(builder, (0, 0, z + 0.025), width - 0.1, depth, allow_tall=False)


def add_kitchen_counter(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a counter, oven and wall cabinets to `builder`, in a box of `width`, `depth` and `height` metres."""
    rng = builder.rng
    veneer = sample_veneer(rng)
    countertop = Material(sample_muted_color(rng), "stone", 0.6, gloss=0.6)
    _add_cabinet_body(builder, width, depth - 0.04, 0.87, veneer, row_count=1)
    builder.add_part(BOX, (0, 0, 0.87), (width + 0.02, depth, 0.04), countertop)
    wall_tiles = sample_wall_paint(rng)._replace(texture="tiles", tile_size=0.5, gloss=0.6)
    builder.add_part(WALL_QUAD, (0, 0.005 - depth / 2, 0.9), (width, 0, 0.55), wall_tiles)
    with builder.push_group(None, (0, 0.17 - depth / 2, 1.42)):
        _add_cabinet_body(builder, width, 0.33, height - 1.42, veneer, row_count=1)
    oven_x = rng.uniform(-1, 1) * (width / 2 - 0.35)
    with builder.push_group("appliance", (oven_x, 0, 0)):
        builder.add_part(BOX, (0, 0.02, 0.05), (0.6, depth, 0.87), rng.choice([STEEL, WHITE]))
        builder.add_part(BOX, (0, 0.03, 0.28), (0.48, depth, 0.4), BLACK)
    scatter_clutter(builder, (0, 0, 0.91), width, depth - 0.1, allow_tall=False)


def add_fridge(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a fridge to `builder`, in a box of `width`, `depth` and `height` metres."""
    material = builder.rng.choice([WHITE, STEEL])
    _add_cabinet_body(builder, width, depth, height, material, row_count=2, nominal_door_width=width)


def add_floor_lamp(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a floor lamp to `builder`, in a box of `width`, `depth` and `height` metres."""
    add_lamp(builder, height, diameter=min(width, depth))


def add_house_plant(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a potted plant to `builder`, in a box of `width`, `depth` and `height` metres."""
    add_potted_plant(builder, height, diameter=min(width, depth))


def add_container(builder: MeshBuilder, width: float, depth: float, height: float) -> None:
    """Add a box, bin, bag or footstool of `width`, `depth` and `height` metres to `builder`."""
    variants = [(BOX, sample_veneer), (POT, sample_plastic), (ROUNDED_BOX, sample_cloth), (CYLINDER, sample_cloth)]
    primitive, sample_material = builder.rng.choice(variants)
    builder.add_part(primitive, (0, 0, 0), (width, depth, height), sample_material(builder.rng))


def _add_legs(
    builder: MeshBuilder, width: float, depth: float, height: float, material: Material, thickness: float = 0.05
) -> None:
    x_offset, y_offset = (width - thickness) / 2, (depth - thickness) / 2
    for x in (-x_offset, x_offset):
        for y in (-y_offset, y_offset):
            builder.add_part(BOX, (x, y, 0), (thickness, thickness, height), material)


def _add_cabinet_body(
    builder: MeshBuilder,
    width: float,
    depth: float,
    height: float,
    material: Material,
    row_count: int,
    nominal_door_width: float = 0.5,
) -> None:
    """Add a box whose front has doors if `row_count` is 1, and otherwise `row_count` rows of drawers."""
    builder.add_part(BOX, (0, -0.01, 0), (width, depth - 0.02, height), material)
    red, green, blue = material.color
    gap_material = material._replace(color=(red * 0.7, green * 0.7, blue * 0.7))
    front_y = depth / 2 - 0.018
    builder.add_part(WALL_QUAD, (0, front_y, 0.03), (width - 0.03, 0, height - 0.05), gap_material)

    handle = builder.rng.choice([STEEL, BLACK])
    column_count = max(1, round(width / nominal_door_width))
    cell_width, cell_height = (width - 0.03) / column_count, (height - 0.06) / row_count
    for column in range(column_count):
        x = (column - (column_count - 1) / 2) * cell_width
        for row in range(row_count):
            z = 0.045 + row * cell_height
            builder.add_part(BOX, (x, front_y, z), (cell_width - 0.014, 0.012, cell_height - 0.014), material)
            if row_count == 1:
                handle_x = x + (-1) ** column * cell_width * 0.36
                builder.add_part(BOX, (handle_x, depth / 2, z + cell_height * 0.5), (0.018, 0.03, 0.13), handle)
            else:
                builder.add_part(BOX, (x, depth / 2, z + cell_height * 0.55), (0.12, 0.03, 0.018), handle)
