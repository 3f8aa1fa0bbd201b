"""The dataset readers' rules for depth units and orientation, which `predict` applies to its inputs too.

`fusion` imports no dataset reader, and takes these rules only from this module.
"""

from .datasets.base import DatasetOptions
from .datasets.depth_units import read_metres, resolve_depth_scales
from .datasets.orientation import infer_calibration_grid, orient_calibration, orient_size
from .datasets.recording_units import resolve_recording_units

__all__ = [
    "DatasetOptions",
    "infer_calibration_grid",
    "orient_calibration",
    "orient_size",
    "read_metres",
    "resolve_depth_scales",
    "resolve_recording_units",
]
