"""TartanAir v1 and v2: rendered trajectories with dense depth, from the forward-facing left camera."""

import re

import numpy as np

from ...common.geometry.images import Intrinsics
from ..media.depth import read_depth
from ..media.files import list_files, remove_suffix
from ..media.images import open_image
from .base import Dataset, DatasetInfo, Frame, FrameGeometry, Source, Split

_IMAGE_PATTERN = re.compile(
    r"(?P<trajectory>(?:.*/)?)image_(?P<camera>left|lcam_front)/(?P<number>[0-9]+)_(?P=camera)\.[^.]+"
)
IMAGE_SIZE_BY_CAMERA = {"left": (480, 640), "lcam_front": (640, 640)}
FOCAL_PIXELS = 320
_SPLIT_BY_TRAJECTORY: dict[str, Split] = {"P000": "test"}
# In metres. The sky's depth differs between environments, and in some it is a dome a few hundred metres away.
MIN_SKY_DEPTH = 200


class TartanAir(Dataset):
    """Reads v1's .npy depth and v2's packed PNG depth, with the sky as missing."""

    info = DatasetInfo(name="tartanair", max_depth=MIN_SKY_DEPTH)
    download_hint = (
        "From https://tartanair.org download the left images and depth of any environments, and unpack them there, "
        "as in ENV/Easy/P000/image_left/ (v1) or ENV/Data_easy/P000/image_lcam_front/ (v2)."
    )

    def list_frames(self) -> list[Frame]:
        paths = [path.removeprefix("./") for path in list_files(self.root, ".", (".png", ".jpg", ".npy"))]
        depth_paths = {remove_suffix(path): path for path in paths if "_depth." in path}
        frames = []
        for match in filter(None, map(_IMAGE_PATTERN.fullmatch, paths)):
            trajectory, camera, number = match.groups()
            depth_path = depth_paths.get(f"{trajectory}depth_{camera}/{number}_{camera}_depth")
            sequence = trajectory.rstrip("/") or self.root.name
            split = _SPLIT_BY_TRAJECTORY.get(sequence[-4:])
            ground_truths = {"depth": Source((depth_path,))} if depth_path else {}
            image, calibration = Source((match[0],)), Source(settings=camera)
            frames.append(
                Frame(remove_suffix(match[0]), split, image, ground_truths, calibration, sequence, int(number))
            )
        return frames

    def read_geometry(self, frame: Frame) -> FrameGeometry:
        size = self.require_calibrated_size(frame, IMAGE_SIZE_BY_CAMERA[frame.calibration.settings])
        intrinsics = Intrinsics(FOCAL_PIXELS, FOCAL_PIXELS, size[1] / 2, size[0] / 2)
        return FrameGeometry(size, intrinsics, (0, 0, *size), size)

    def read_ground_truth(self, frame: Frame, name: str) -> np.ndarray:
        path = self.root / frame.ground_truths[name].files[0]
        if path.suffix.lower() == ".npy":
            metres = read_depth(path).astype(np.float32)
        else:
            with open_image(path, "a depth map") as image:
                if image.mode != "RGBA":
                    raise ValueError("it lacks the four 8-bit channels that encode a float32; use the original file")
                metres = np.asarray(image).take([2, 1, 0, 3], 2).view("<f4")[..., 0]  # BGRA byte order
        return np.where(metres < MIN_SKY_DEPTH, metres, 0)

    def find_right_image(self, frame: Frame) -> Source | None:
        return self._find_sibling_image(frame, "_left", "_right") or self._find_sibling_image(frame, "_lcam_", "_rcam_")
