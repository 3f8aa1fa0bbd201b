"""MegaDepth v1: internet photos with depth from multi-view stereo, at an unknown scale."""

import re

import h5py
import numpy as np

from ...common.geometry.images import make_centered_intrinsics
from ..media.files import list_files, remove_suffix, translate_read_errors
from .base import Dataset, DatasetInfo, Frame, FrameGeometry, OrdinalDepthError, Source, Split

_IMAGE_PATTERN = re.compile(r"(?P<model>(?:.*/)?(?P<scene>[^/]+)/dense[0-9]*)/imgs/(?P<name>[^/]+)\.[^.]+")
MAX_LABEL_COUNT = 256


def _get_scene_split(scene: str) -> Split:
    """Return the split of `scene` by its number, so that it does not depend on which scenes are downloaded."""
    if not scene.isdecimal() or int(scene) % 10 == 0:
        return "test"
    return "val" if int(scene) % 10 == 5 else "train"


def is_ordinal(values: np.ndarray) -> bool:
    """Return whether `values` holds foreground and background labels, which MegaDepth stores like depth maps."""
    if not values.any():
        return False
    return bool(values.min() < 0 or (values.max() < MAX_LABEL_COUNT and (values % 1 == 0).all()))


class MegaDepth(Dataset):
    """Reads uncalibrated photos and their HDF5 depth maps."""

    info = DatasetInfo(name="megadepth", max_depth=None, metric=False)
    default_size = (336, 336)  # square, so that portrait and landscape photos are stretched equally
    download_hint = (
        "From https://www.cs.cornell.edu/projects/megadepth/ download MegaDepth v1 (any subset of scenes) and unpack "
        "it there, as in MegaDepth_v1/0001/dense0/imgs/ with depths/ beside it."
    )

    def list_frames(self) -> list[Frame]:
        paths = [path.removeprefix("./") for path in list_files(self.root, ".", (".jpg", ".jpeg", ".png", ".h5"))]
        depth_paths = {remove_suffix(path): path for path in paths if path.lower().endswith(".h5")}
        frames = []
        for path in paths:
            # The root's name is prepended, since the root may be a scene's own directory.
            if match := _IMAGE_PATTERN.fullmatch(f"{self.root.name}/{path}"):
                depth_path = depth_paths.get(f"{match['model']}/depths/{match['name']}".partition("/")[2])
                ground_truths = {"depth": Source((depth_path,))} if depth_path else {}
                split = _get_scene_split(match["scene"])
                frames.append(Frame(remove_suffix(path), split, Source((path,)), ground_truths))
        return frames

    def read_geometry(self, frame: Frame) -> FrameGeometry:
        size = self.read_image_size(frame)
        return FrameGeometry(size, make_centered_intrinsics(size, None), (0, 0, *size), size, calibrated=False)

    def read_ground_truth(self, frame: Frame, name: str) -> np.ndarray:
        path = self.root / frame.ground_truths[name].files[0]
        with translate_read_errors(path, "a depth map"), h5py.File(path) as file:
            values = np.nan_to_num(np.asarray(file["depth"], np.float32), posinf=0, neginf=0)
        if is_ordinal(values):
            raise OrdinalDepthError
        return values
