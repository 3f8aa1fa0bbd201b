"""The catalog of furniture at real-world sizes, and its collision-free placement in a room."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .builder import MeshBuilder
from .furniture import (
    add_bed,
    add_bookcase,
    add_cabinet,
    add_chair,
    add_container,
    add_desk,
    add_dining_set,
    add_floor_lamp,
    add_fridge,
    add_house_plant,
    add_kitchen_counter,
    add_sofa,
    add_table,
    add_television,
)
from .sampling import Range
from .vectors import Vec3
from .wall_fixtures import add_door, add_framed_picture, add_wall_shelves, add_window

_MAX_PLACEMENT_ATTEMPTS = 16


class FurnitureSpec(NamedTuple):
    """One type of furniture. Ranges are in metres."""

    generator: Callable[[MeshBuilder, float, float, float], None]  # takes the builder, width, depth and height
    class_name: str
    width: Range
    depth: Range
    height: Range
    elevation: Range = (0, 0)  # of its base, above the floor
    freestanding: float = 0.0  # the probability that it is not placed against a wall


FURNITURE_SPECS = {
    "bed": FurnitureSpec(add_bed, "bed", (1.0, 1.8), (2.0, 2.1), (0.85, 1.25)),
    "sofa": FurnitureSpec(add_sofa, "sofa", (1.6, 2.4), (0.85, 1.0), (0.8, 0.95), freestanding=0.15),
    "armchair": FurnitureSpec(add_sofa, "sofa", (0.85, 1.05), (0.8, 0.9), (0.8, 1.0), freestanding=0.5),
    "chair": FurnitureSpec(add_chair, "chair", (0.4, 0.48), (0.42, 0.46), (0.82, 1.0), freestanding=0.6),
    "coffee_table": FurnitureSpec(add_table, "table", (0.7, 1.2), (0.5, 0.7), (0.38, 0.5), freestanding=1),
    "table": FurnitureSpec(add_table, "table", (0.6, 1.4), (0.5, 0.8), (0.7, 0.78), freestanding=0.4),
    "dining_set": FurnitureSpec(add_dining_set, "table", (1.1, 1.8), (1.5, 1.7), (0.85, 1.0), freestanding=1),
    "desk": FurnitureSpec(add_desk, "table", (1.1, 1.7), (1.1, 1.2), (1.1, 1.2), freestanding=0.2),
    "nightstand": FurnitureSpec(add_cabinet, "cabinet", (0.4, 0.55), (0.38, 0.45), (0.5, 0.65)),
    "dresser": FurnitureSpec(add_cabinet, "cabinet", (0.7, 1.5), (0.42, 0.52), (0.75, 1.2)),
    "island": FurnitureSpec(add_cabinet, "cabinet", (1.1, 1.7), (0.6, 0.9), (0.88, 0.92), freestanding=1),
    "wardrobe": FurnitureSpec(add_cabinet, "cabinet", (0.9, 1.7), (0.55, 0.62), (1.8, 2.1)),
    "television": FurnitureSpec(add_television, "cabinet", (1.0, 1.6), (0.4, 0.48), (1.05, 1.35)),
    "bookcase": FurnitureSpec(add_bookcase, "shelf", (0.7, 1.4), (0.28, 0.36), (1.1, 2.1)),
    "counter": FurnitureSpec(add_kitchen_counter, "cabinet", (1.5, 2.9), (0.6, 0.64), (2.05, 2.25)),
    "fridge": FurnitureSpec(add_fridge, "appliance", (0.6, 0.85), (0.62, 0.7), (1.5, 1.85)),
    "lamp": FurnitureSpec(add_floor_lamp, "lamp", (0.35, 0.45), (0.35, 0.45), (1.4, 1.75)),
    "plant": FurnitureSpec(add_house_plant, "vegetation", (0.5, 0.8), (0.5, 0.8), (0.8, 1.6)),
    "container": FurnitureSpec(add_container, "clutter", (0.25, 0.5), (0.25, 0.45), (0.2, 0.5), freestanding=0.4),
    "door": FurnitureSpec(add_door, "door", (0.88, 1.02), (0.4, 0.5), (2.03, 2.12)),
    "window": FurnitureSpec(add_window, "window", (1.1, 2.2), (0.16, 0.16), (1.1, 1.3), elevation=(0.9, 1.05)),
    "picture": FurnitureSpec(
        add_framed_picture, "picture", (0.3, 1.0), (0.05, 0.05), (0.3, 0.75), elevation=(1.15, 1.6)
    ),
    "shelf": FurnitureSpec(add_wall_shelves, "shelf", (0.6, 1.3), (0.22, 0.26), (0.35, 0.75), elevation=(1.2, 1.5)),
}


class FloorPlan:
    """The occupied space of a rectangular room, as axis-aligned bounding boxes.

    Args:
        builder: The destination of placed furniture.
        width: The room spans x from 0 to `width`, in metres.
        y_min: The position of the near wall, in metres.
        y_max: The position of the far wall, in metres.
    """

    def __init__(self, builder: MeshBuilder, width: float, y_min: float, y_max: float) -> None:
        self._builder = builder
        self._width = width
        self._y_min = y_min
        self._y_max = y_max
        self._occupied_boxes: list[tuple[Vec3, Vec3]] = []

    def reserve_box(self, center: Vec3, half_size: Vec3) -> None:
        """Exclude furniture from the box with the given `center` and `half_size`, in metres."""
        self._occupied_boxes.append((center, half_size))

    def place_furniture(self, spec: FurnitureSpec) -> None:
        """Add one instance of `spec` by rejection sampling. It is omitted if every attempt collides."""
        rng = self._builder.rng
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            width, depth, height = rng.uniform(*spec.width), rng.uniform(*spec.depth), rng.uniform(*spec.height)
            z = rng.uniform(*spec.elevation)
            is_freestanding = rng.random() < spec.freestanding
            wall_index = rng.choice([1, 1, 2, 2, 2, 3, 3, 0])  # Wall 0 is behind the camera.
            yaw = wall_index * math.pi / 2 + (rng.gauss(0, 0.25) if is_freestanding else 0)

            cos, sin = abs(math.cos(yaw)), abs(math.sin(yaw))
            half_x, half_y = (width * cos + depth * sin) / 2, (width * sin + depth * cos) / 2
            x_min, x_max = half_x, self._width - half_x
            y_min, y_max = self._y_min + half_y, self._y_max - half_y
            x, y = rng.uniform(x_min, x_max), rng.uniform(y_min, y_max)
            if not is_freestanding:
                x, y = [(x, y_min), (x_max, y), (x, y_max), (x_min, y)][wall_index]

            center, half_size = (x, y, z + height / 2), (half_x, half_y, height / 2)
            if x_min <= x_max and y_min <= y_max and not self._has_collision(center, half_size):
                self.reserve_box(center, half_size)
                with self._builder.push_group(spec.class_name, (x, y, z), yaw):
                    spec.generator(self._builder, width, depth, height)
                return

    def _has_collision(self, center: Vec3, half_size: Vec3) -> bool:
        (x, y, z), (half_x, half_y, half_z) = center, half_size
        return any(
            abs(x - box_center[0]) < half_x + box_half_size[0]
            and abs(y - box_center[1]) < half_y + box_half_size[1]
            and abs(z - box_center[2]) < half_z + box_half_size[2]
            for box_center, box_half_size in self._occupied_boxes
        )
