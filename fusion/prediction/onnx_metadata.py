"""The metadata that `export` stores in an ONNX file. It imports no torch."""

import json
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import BaseModel

from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Intrinsics, Size

_TEXT_FIELDS = "unit", "licence", "focal_source", "model_hash", "thirdeye_version"


class OnnxMetadata(BaseModel):
    """The `metadata_props` of an exported file. Text is stored as it is, and other values as JSON.

    Attributes:
        input_size: The (height, width) of the input images.
        intrinsics: fx, fy, cx, cy in pixels of those images. If they are an input, those of the training camera.
        distortion: The coefficients of the lens distortion that the file compensates, in OpenCV's order.
        fisheye: Whether `distortion` follows OpenCV's fisheye model.
        focal_source: The source of `intrinsics`.
        scales_with_focal: Whether depth is proportional to the focal length. False if the run's was only assumed.
        unit: The unit of the outputs: "metres", or "relative" for a run that was trained on no metric depth.
        png16_max_depth: The depth that a 16-bit PNG of the output must be able to represent.
        licence: The terms of the weights in the file.
        model_hash: The identity of the run's weights and of the export's options.
        thirdeye_version: The release that wrote the file.
    """

    input_size: Size
    intrinsics: Intrinsics
    distortion: tuple[float, ...]
    fisheye: bool
    focal_source: Literal["given", "EXIF", "KITTI's intrinsics", "training camera"]
    scales_with_focal: bool
    unit: Literal["metres", "relative"]
    png16_max_depth: float
    licence: str
    model_hash: str
    thirdeye_version: str

    @property
    def calibration(self) -> Calibration:
        """The file's camera."""
        return Calibration(
            intrinsics=self.intrinsics, size=self.input_size, distortion=self.distortion, fisheye=self.fisheye
        )

    def to_properties(self) -> dict[str, str]:
        """Return the fields as ONNX metadata."""
        fields = self.model_dump(mode="json")
        return {key: value if key in _TEXT_FIELDS else json.dumps(value) for key, value in fields.items()}

    @classmethod
    def from_properties(cls, properties: Mapping[str, str]) -> Self:
        """Parse `properties`, ignoring unknown keys. Raises KeyError or ValueError if one is missing or invalid."""
        return cls.model_validate(
            {key: properties[key] if key in _TEXT_FIELDS else json.loads(properties[key]) for key in cls.model_fields}
        )
