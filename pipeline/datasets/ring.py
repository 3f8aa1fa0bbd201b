"""The binocular paper's data: stereo sequences around a ring of objects, with classes and depth for both eyes."""

import numpy as np

from .. import rendering
from .base import EXTRA_CHANNELS, DatasetInfo, Frame, Source, Split
from .scenes import TRAJECTORY_FRAME_COUNT, Scenes, render_frame

SCENE_COUNTS: dict[Split, int] = {"train": 40, "val": 7, "test": 4}
FRAMES_PER_SCENE = 50
FIRST_SEED = 2_000_000  # above the seeds of the "scenes" dataset, so that the two share no scene


class Ring(Scenes):
    """Renders a fixed set of ring scenes for each split."""

    info = DatasetInfo(name="ring", max_depth=2 * 5.2)
    supported_options = ("scenes",)

    def list_frames(self) -> list[Frame]:
        """Return the frames of at most `scenes` scenes of each split."""
        frames = []
        for split_index, (split, scene_count) in enumerate(SCENE_COUNTS.items()):
            for scene_index in range(min(scene_count, self.options.scenes or scene_count)):
                sequence = f"ring/{FIRST_SEED + 1000 * split_index + scene_index}"
                for position in range(0, TRAJECTORY_FRAME_COUNT, TRAJECTORY_FRAME_COUNT // FRAMES_PER_SCENE):
                    source = Source(settings=f"{sequence} {position} {rendering.REVISION}")
                    ground_truths, extras = (
                        dict.fromkeys(("depth", "right"), source),
                        dict.fromkeys(EXTRA_CHANNELS, source),
                    )
                    frame_id = f"{sequence}/{position}"
                    frames.append(
                        Frame(frame_id, split, source, ground_truths, Source(), sequence, position, extras=extras)
                    )
        return frames

    def read_ground_truth(self, frame: Frame, name: str) -> np.ndarray:
        return render_frame(frame.id, self.size, name == "right").depth

    def read_extra(self, frame: Frame, name: str) -> np.ndarray:
        if name == "classes":
            return np.dstack([render_frame(frame.id, self.size, is_right).classes for is_right in (False, True)])
        return super().read_extra(frame, name)
