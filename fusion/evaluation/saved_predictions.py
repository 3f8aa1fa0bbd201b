"""Saves the predictions of an evaluation as ID.npy files, which `FilePredictor` reads."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from ...common.atomic_io import open_output
from ...common.errors import CacheError
from ...pipeline.cache import FrameRecord
from ..runs.output_checks import require_writable_outputs


class PredictionWriter:
    """Writes the predictions for `rows` under `directory`.

    Raises:
        CacheError: If a frame's id would place its file outside `directory`.
        OutputError: If a file is not writable, or would replace an edited or foreign file.
    """

    def __init__(self, directory: Path, rows: Sequence[FrameRecord]) -> None:
        self.directory = directory
        require_writable_outputs([self._get_path(row) for row in rows])

    def _get_path(self, row: FrameRecord) -> Path:
        relative_path = PureWindowsPath(row.id)  # which takes both kinds of slash as separators
        if relative_path.root or ".." in relative_path.parts or Path(row.id).drive:
            raise CacheError(f"The frame id {row.id!r} is not a relative path. Omit `save_predictions`.")
        return self.directory / f"{row.id}.npy"

    def save_prediction(self, row: FrameRecord, depth: np.ndarray) -> None:
        """Write `depth`, (H, W) in metres, as the float32 prediction for `row`."""
        with open_output(self._get_path(row)) as file:
            np.save(file, depth.astype(np.float32, copy=False))
