"""The registry of scene kinds."""

from contextlib import suppress
from random import Random

from ...common.geometry.images import Intrinsics
from . import varied
from .builder import MeshBuilder
from .camera import CameraPath, make_intrinsics
from .camera_paths import CameraPathSampler, NoCameraPathError
from .ring import build_ring
from .room import build_room
from .sampling import sample_log_uniform
from .scene import Scene
from .street import build_street

# Kind -> (generator, mean normalized focal length). Rooms match NYU's camera, and streets KITTI's.
_DEFAULT_GENERATORS = {"room": (build_room, 0.94), "street": (build_street, 1.05), "ring": (build_ring, 1.1)}
# Kind -> (generator, maximum normalized focal length).
_VARIED_GENERATORS = {
    "tabletop": (varied.build_tabletop, 3.0),
    "figures": (varied.build_figures, 3.0),
    "garden": (varied.build_garden, 2.0),
    "landscape": (varied.build_landscape, 2.5),
    "varied-room": (varied.build_varied_room, 1.8),
    "varied-street": (varied.build_varied_street, 2.5),
}
_MIN_NORMALIZED_FOCAL = 0.5  # a horizontal field of view of 98 degrees at 4:3

DEFAULT_KINDS = tuple(_DEFAULT_GENERATORS)
KINDS = (*_DEFAULT_GENERATORS, *_VARIED_GENERATORS)
FAR_KINDS = ("figures", "garden", "landscape", "varied-street")  # Much of their geometry is beyond lidar range.
FAR_KINDS_MAX_DEPTH = 500.0  # metres; an upper bound on the depth of all geometry


def build_scene(kind: str, seed: int) -> Scene:
    """Generate a scene deterministically.

    Args:
        kind: One of `KINDS`.
        seed: The random seed of the geometry, lighting, focal length and camera path.

    Raises:
        ValueError: If `kind` is unknown.
        ResourceError: If Embree is not installed.
    """
    normalized_focal = _sample_normalized_focal(kind, seed)
    rng = Random(f"{kind} {seed}")
    path: CameraPath | CameraPathSampler
    while True:
        builder = MeshBuilder(rng)
        if kind in _VARIED_GENERATORS:
            build_varied, _ = _VARIED_GENERATORS[kind]
            lighting, path = build_varied(builder, normalized_focal)
        else:
            build_default, _ = _DEFAULT_GENERATORS[kind]
            lighting, path = build_default(builder)
        with suppress(NoCameraPathError):  # Rare. The next iteration samples new geometry from the same generator.
            return Scene(builder.build_mesh(), lighting, path, normalized_focal)


def intrinsics(kind: str, seed: int, size: tuple[int, int]) -> Intrinsics:
    """Return `build_scene(kind, seed).intrinsics(size)` without building the scene.

    Args:
        kind: One of `KINDS`.
        seed: The scene's random seed.
        size: The image's (height, width) in pixels.

    Raises:
        ValueError: If `kind` is unknown or `size` is not positive.
    """
    return make_intrinsics(_sample_normalized_focal(kind, seed), size)


def _sample_normalized_focal(kind: str, seed: int) -> float:
    """Return the focal length of the scene (`kind`, `seed`), divided by sqrt(height * width)."""
    if kind not in KINDS:
        raise ValueError(f"`kind` must be one of {', '.join(KINDS)}, got {kind!r}")
    rng = Random(f"lens {kind} {seed}")
    if kind in _VARIED_GENERATORS:
        _, max_focal = _VARIED_GENERATORS[kind]
        return sample_log_uniform(rng, _MIN_NORMALIZED_FOCAL, max_focal)
    _, mean_focal = _DEFAULT_GENERATORS[kind]
    return mean_focal * rng.uniform(0.92, 1.08)
