"""Rendered scenes as a dataset. A frame has no file: it is a scene kind, a seed and a position on a trajectory."""

import math
from functools import lru_cache

import numpy as np

from ...common.errors import ConfigurationError
from ...common.geometry.images import Size
from .. import rendering
from ..rendering.kinds import DEFAULT_KINDS, FAR_KINDS, FAR_KINDS_MAX_DEPTH
from .base import Dataset, DatasetInfo, DatasetOptions, Frame, FrameGeometry, Source, Split
from .lidar import make_scan_mask

DEFAULT_SCENE_COUNT = 200
TRAJECTORY_FRAME_COUNT = 150  # five seconds of video, at 8 m/s in a street
DEFAULT_POSITIONS = (25, 75, 125)
CLIP_START_POSITION = 75
REFERENCE_STEREO_SIDE = 224  # the image side in pixels at which the baseline is a human's


def _get_scene_split(seed: int) -> Split:
    """Return the split of the scene `seed`, which does not depend on the number of scenes."""
    return "test" if seed % 10 == 1 else "val" if seed % 10 == 5 else "train"


@lru_cache(maxsize=4)
def _get_scene(kind: str, seed: int) -> rendering.Scene:
    return rendering.build_scene(kind, seed)


@lru_cache(maxsize=16)  # each thread of a worker requests a frame's image and then its depth
def render_frame(frame_id: str, size: Size, is_right: bool) -> rendering.View:
    """Render `frame_id`, KIND/SEED/POSITION, at `size` with its labels, from the right camera if `is_right`."""
    kind, seed, position = frame_id.split("/")
    scene = _get_scene(kind, int(seed))
    camera = scene.camera(int(position) / TRAJECTORY_FRAME_COUNT)
    # A smaller image has a wider baseline, so that disparity in pixels is independent of the size.
    baseline = rendering.BASELINE * REFERENCE_STEREO_SIDE / math.sqrt(size[0] * size[1])
    return rendering.render(scene, camera.right(baseline) if is_right else camera, size)


class Scenes(Dataset):
    """Renders procedural scenes on demand, cycling through the scene kinds."""

    info = DatasetInfo(name="scenes", max_depth=80, far_is_sky=True)
    supported_options: tuple[str, ...] = ("scenes", "kinds", "clip", "lidar")
    size: Size
    default_size = (224, 224)

    def __init__(self, options: DatasetOptions, size: Size | None = None) -> None:
        super().__init__(options, size)
        if options.lidar:
            self.info = self.info.model_copy(update={"training_truths": ("lidar",), "sparse": True})
        self.kinds = tuple(dict.fromkeys(options.kinds or DEFAULT_KINDS))
        if unknown_kinds := [kind for kind in self.kinds if kind not in rendering.KINDS]:
            raise ConfigurationError(
                f"Unknown scene kind {unknown_kinds[0]!r} in `kinds`. Choose from {', '.join(rendering.KINDS)}."
            )
        if set(self.kinds) & set(FAR_KINDS):  # otherwise terrain and water beyond 80 m would be labeled sky
            self.info = self.info.model_copy(update={"max_depth": FAR_KINDS_MAX_DEPTH})

    def list_frames(self) -> list[Frame]:
        clip_length = self.options.clip
        positions = range(CLIP_START_POSITION, CLIP_START_POSITION + clip_length) if clip_length else DEFAULT_POSITIONS
        frames = []
        for index in range(self.options.scenes or DEFAULT_SCENE_COUNT):
            seed, kind_index = divmod(index, len(self.kinds))
            sequence, split = f"{self.kinds[kind_index]}/{seed:05d}", _get_scene_split(seed)
            for position in positions:
                source = Source(settings=f"{sequence} {position} {rendering.REVISION}")
                ground_truths = {"depth": source}
                if self.options.lidar is not None:  # distinct sources, so that toggling `lidar` invalidates depth
                    ground_truths = {name: Source(settings=f"{source.settings} {name}") for name in ("depth", "lidar")}
                frames.append(
                    Frame(f"{sequence}/{position}", split, source, ground_truths, Source(), sequence, position)
                )
        return frames

    def read_geometry(self, frame: Frame) -> FrameGeometry:
        kind, seed, _ = frame.id.split("/")
        return FrameGeometry(self.size, rendering.intrinsics(kind, int(seed), self.size), (0, 0, *self.size), self.size)

    def read_image(self, frame: Frame) -> np.ndarray:
        return render_frame(frame.id, self.size, False).rgb

    def read_ground_truth(self, frame: Frame, name: str) -> np.ndarray:
        rendered = render_frame(frame.id, self.size, False)
        return rendered.depth * make_scan_mask(rendered.intrinsics, self.size) if name == "lidar" else rendered.depth

    def find_right_image(self, frame: Frame) -> Source | None:
        return frame.image

    def read_extra(self, frame: Frame, name: str) -> np.ndarray:
        return render_frame(frame.id, self.size, True).rgb
