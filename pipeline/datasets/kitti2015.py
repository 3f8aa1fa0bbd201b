"""The 200 labelled pairs of KITTI's 2015 stereo benchmark. They come from the raw drives, so all are test frames."""

import numpy as np

from ...common.errors import DataError, format_count
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import KB_SIZE, compute_kb_crop, make_centered_intrinsics
from ...common.geometry.stereo_rig import StereoRig
from ...common.progress import log
from ..media.depth import read_16bit_depth
from ..media.files import get_stem, list_files, remove_suffix
from . import lidar
from .base import Dataset, DatasetInfo, Frame, FrameGeometry, Source

NOMINAL_BASELINE = 0.54  # metres
DISPARITY_UNITS_PER_PIXEL = 256
CALIBRATION_HINT = "Unpack data_scene_flow_calib.zip over the dataset."


class Kitti2015(Dataset):
    """Reads the left image of each pair, and converts its disparity to depth."""

    info = DatasetInfo(name="kitti2015", max_depth=80, sparse=True, published={"test": 200})
    supported_options = ("root", "labels", "stereo_baseline")
    default_size = KB_SIZE
    download_hint = (
        "From https://www.cvlibs.net/datasets/kitti/eval_scene_flow.php download data_scene_flow.zip and its "
        "calibration, and unpack them there, as in training/image_2/000000_10.png."
    )

    def _list_by_stem(self, directory: str, *suffixes: str) -> dict[str, str]:
        return {get_stem(path): path for path in list_files(self.root, directory, suffixes)}

    def list_frames(self) -> list[Frame]:
        disparities = self._list_by_stem("training/disp_occ_0", ".png")
        calibrations = self._list_by_stem("data_scene_flow_calib/training/calib_cam_to_cam", ".txt")
        calibrations |= self._list_by_stem("training/calib_cam_to_cam", ".txt")
        images = self._list_by_stem("training/image_2", ".png", ".jpg", ".jpeg")
        frames = []
        for stem, path in images.items():
            if not stem.endswith("_10"):  # _11 is the next frame, and has no disparity
                continue
            scene = stem.removesuffix("_10")
            calibration_files = (calibrations[scene],) if scene in calibrations else ()
            ground_truths = {"depth": Source((disparities[stem], *calibration_files))} if stem in disparities else {}
            frames.append(Frame(remove_suffix(path), "test", Source((path,)), ground_truths, Source(calibration_files)))
        self.record_counts(frames, {"not the first frame of an optical flow pair": len(images) - len(frames)})
        if uncalibrated_count := sum(not frame.calibration.files for frame in frames):
            log.warning(
                f"There is no calibration for {format_count(uncalibrated_count)}, so depth uses the nominal focal "
                f"length for the image size and a baseline of {NOMINAL_BASELINE} m. {CALIBRATION_HINT}"
            )
        return frames

    def read_stereo_rig(self, frame: Frame) -> StereoRig:
        image_path, size = self.root / frame.image.files[0], self.read_image_size(frame)
        if frame.calibration.files:
            path = self.root / frame.calibration.files[0]
            lidar.require_calibrated_size(image_path, size, path)
            return lidar.read_stereo_rig(path, CALIBRATION_HINT)
        if size not in lidar.FOCAL_BY_IMAGE_SIZE:
            raise DataError(
                f"{image_path} is {size[0]}x{size[1]}, which is not one of KITTI's image sizes, so its focal length is "
                "unknown. Use the original file."
            )
        camera = Calibration(intrinsics=make_centered_intrinsics(size, lidar.FOCAL_BY_IMAGE_SIZE[size]))
        return StereoRig.from_baseline(camera, NOMINAL_BASELINE)

    def read_geometry(self, frame: Frame) -> FrameGeometry:
        size = self.read_image_size(frame)
        return FrameGeometry(size, self.read_stereo_rig(frame).left.intrinsics, compute_kb_crop(size), size)

    def read_ground_truth(self, frame: Frame, name: str) -> np.ndarray:
        disparity = read_16bit_depth(self.root / frame.ground_truths[name].files[0], DISPARITY_UNITS_PER_PIXEL)
        rig = self.read_stereo_rig(frame)
        return np.divide(
            rig.left.intrinsics.fx * rig.baseline, disparity, out=np.zeros_like(disparity), where=disparity > 0
        )

    def find_right_image(self, frame: Frame) -> Source | None:
        return self._find_sibling_image(frame, "image_2", "image_3")
