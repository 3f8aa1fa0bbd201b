"""The scene description: geometry, lighting, focal length and camera path."""

from typing import NamedTuple

from ...common.geometry.images import Intrinsics
from .builder import Mesh
from .camera import Camera, CameraPath, make_intrinsics
from .camera_effects import CameraEffects
from .camera_paths import CameraPathSampler
from .materials import Color
from .tracing import RayTracer
from .vectors import Vec3


class Weather(NamedTuple):
    """Shading parameters of clouds, ground cover and water."""

    cloud_colors: tuple[Color, Color]  # (lit, shaded)
    cloud_frequency: float  # texture tiles per unit of cloud altitude; higher values give smaller clouds
    grass_color: Color
    grass_min_normal_z: float  # Grass covers terrain whose normal has a larger z component, up to noise.
    snow_altitude: float  # metres
    ripple_amplitude: float  # scales the perturbation of rays reflected by water


class Sky(NamedTuple):
    """The sky gradient, clouds and haze of an outdoor scene."""

    zenith_color: Color
    horizon_color: Color  # also the haze color
    cloud_cover: float  # from 0 (clear) to about 1 (overcast)
    visibility: float  # distance in metres at which haze reduces contrast to 1/e
    weather: Weather | None = None


class Lighting(NamedTuple):
    """One spherical area light, and ambient light. At intensity 1, a surface renders in its albedo."""

    position: Vec3  # metres; the sun is a distant light
    radius: float  # metres; a larger radius gives softer shadows
    falloff_distance: float  # metres at which the direct intensity is halved
    direct_color: Color
    ambient_color: Color
    occlusion_radius: float  # maximum length of ambient occlusion rays, in metres
    sky: Sky | None = None
    camera_effects: CameraEffects | None = None


class Scene:
    """A renderable scene, created by `build_scene`. `render` does not modify it.

    Args:
        mesh: The geometry and materials.
        lighting: The light, sky and camera effects.
        path: The camera path, or a sampler that selects one for `mesh`.
        normalized_focal: The focal length divided by sqrt(height * width).

    Raises:
        NoCameraPathError: If `path` is a sampler and finds no collision-free path.
    """

    def __init__(
        self, mesh: Mesh, lighting: Lighting, path: CameraPath | CameraPathSampler, normalized_focal: float
    ) -> None:
        self.mesh = mesh
        self.lighting = lighting
        self.tracer = RayTracer(mesh.vertices)
        self._path = path.select_path(self.tracer, normalized_focal) if isinstance(path, CameraPathSampler) else path
        self._normalized_focal = normalized_focal

    def camera(self, t: float) -> Camera:
        """Return the pose at parameter `t` of the scene's smooth, collision-free camera path.

        Raises:
            ValueError: If `t` is outside [0, 1].
        """
        if not 0 <= t <= 1:
            raise ValueError(f"`t` must be between 0 and 1, got {t}")
        return self._path(t)

    def intrinsics(self, size: tuple[int, int]) -> Intrinsics:
        """Return (fx, fy, cx, cy) in pixels for an image of `size` (height, width)."""
        return make_intrinsics(self._normalized_focal, size)
