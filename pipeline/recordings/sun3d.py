"""Detection of SUN3D, whose depth PNGs hold millimetres rotated left by three bits."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from ...common.errors import ThirdEyeError
from ...common.sampling import sample_evenly
from ..media.depth import read_depth
from ..media.files import get_stem
from .pairing import FRAME_MICROSECONDS_PATTERN

MIN_MEDIAN_CODE = 500 << 3  # the sensor's minimum range of 0.5 m


def is_sun3d_depth(root: Path, depth_paths: list[str]) -> bool:
    """Return whether the files `depth_paths` below `root` have SUN3D's directories, names and encoding.

    Converted copies keep the names, so the values must confirm it: below 8.192 m, the three low bits are zero.
    """
    if not all(FRAME_MICROSECONDS_PATTERN.fullmatch(get_stem(path)) for path in depth_paths):
        return False
    for path in sample_evenly(depth_paths, 3):
        with suppress(ThirdEyeError):  # `extract` names the frames that cannot be read
            if not (root / path).parent.with_name("image").is_dir():
                return False
            codes = read_depth(root / path)
            if codes.dtype == np.uint16 and (codes := codes[codes > 0]).size:
                return bool(np.mean(codes % 8 == 0) > 0.5 and np.median(codes) > MIN_MEDIAN_CODE)
    return False
