"""Look up a calibration's fields under the spellings of ROS, OpenCV, Kalibr, RealSense and other tools."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...common.geometry.images import Box, Size
from .documents import parse_numbers
from .model_names import (
    FISHEYE_MODELS,
    NEUTRAL_MODELS,
    RADIAL_MODELS,
    REALSENSE_MODELS,
    is_fisheye_model,
    is_model_name,
    normalize_model_name,
)

# All keys are in the form that `normalize_key` returns.
MATRIX_KEYS = (
    *("cameramatrix", "k", "intrinsicmatrix", "mtx", "intrinsics"),
    *("intrinsic", "intrinsicsmatrix", "cameraintrinsics", "camk"),
)
_SCALAR_INTRINSICS_KEYS = (("fx", "fy", "cx", "cy"), ("fx", "fy", "ppx", "ppy"))
_SIZE_KEY_PAIRS = (("w", "h"), ("imgwidth", "imgheight"), ("cols", "rows"))
_DISTORTION_VECTOR = re.compile(
    "(camera|cam|lens)?(d|kc|(dist|distortion)?(coeffs?|coefs?|coefficients?)"
    "|(dist|distortion)(s|params?|parameters?|vector|vec|matrix)?)"
)
_PINHOLE_COEFFICIENTS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4", "taux", "tauy")
_FISHEYE_COEFFICIENTS = ("k1", "k2", "k3", "k4")
_COEFFICIENT_GROUPS = {
    ("radialdistortion", "radial"): ("k1", "k2", "k3", "k4", "k5", "k6"),
    ("tangentialdistortion", "tangential"): ("p1", "p2"),
}
_DISTORTION_MODEL_KEYS = ("distortionmodel", "distortiontype", "distmodel", "disttype", "lensmodel", "lenstype")
_CAMERA_MODEL_KEYS = ("cameramodel", "model", "modeltype", "cameratype", "projectionmodel", "projectiontype")
_MODEL_KEY_HINT = re.compile("lens|projection|model|type")
_FISHEYE_FLAG_KEYS = ("fisheyemodel", "fisheye", "isfisheye", "usefisheye", "usefisheyemodel")
_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
# Mappings whose fields are treated as top-level fields.
_SECTION_KEYS = (*MATRIX_KEYS, "camera", "projectionparameters", "resolution", "imagesize", "cameraresolution")
# A key that matches the first pattern describes distortion, unless the second marks it as a statistic or a solver flag.
_DISTORTION_HINT = re.compile("dist(?!ance|r)|coef|radial|tangential|fisheye|poly(?!gon)|prism|^(xi|[kd][0-9]+|p[12])$")
_METADATA_HINT = re.compile(
    "undist(?!.*(coef|param))|(?<!di)std|err|cov|sigma|uncertain|flag|fix|zero|^(num|use)|count"
)


class _Field(NamedTuple):
    label: str  # the key as spelled in the file, quoted
    value: Any


def normalize_key(key: str) -> str:
    """Return `key` in lower case, without punctuation or ORB-SLAM's "Camera." prefix."""
    return re.sub("[^a-z0-9]", "", re.sub(r"^camera1?\.", "", key.lower()))


def _flatten_sections(document: dict[str, Any]) -> Iterator[tuple[str, _Field]]:
    for name, value in document.items():
        key = normalize_key(name)
        is_distortion = bool(_DISTORTION_VECTOR.fullmatch(key))
        if not (isinstance(value, dict) and "data" not in value and (is_distortion or key in _SECTION_KEYS)):
            yield key, _Field(repr(name), value)
            continue
        for child_key, field in _flatten_sections(value):
            if is_distortion and child_key in ("model", "type", "name"):
                child_key = "distortionmodel"
            elif is_distortion and not _is_distortion_key(child_key):
                child_key = f"distortion{child_key}"  # raises later, unless it is a spelling of the vector
            yield child_key, field


def _is_distortion_key(key: str) -> bool:
    return key in _PINHOLE_COEFFICIENTS or bool(_DISTORTION_HINT.search(key) or _DISTORTION_VECTOR.fullmatch(key))


def _is_empty(value: Any) -> bool:
    """Return whether `value` is null, a boolean or all zeros, and so specifies no distortion coefficient."""
    try:
        return not any(parse_numbers(value, ""))
    except ValueError:
        return str(value).lower() in _BOOLEANS


class CalibrationFields:
    """The fields of one camera. Each `pop_` method consumes the fields that it interprets, and raises ValueError."""

    def __init__(self, document: dict[str, Any]) -> None:
        self._fields: dict[str, _Field] = {}
        self._is_matlab = "RadialDistortion" in document
        for key, field in _flatten_sections(document):
            previous = self._fields.setdefault(key, field)
            # `K` (matrix) and `k` (coefficients), for example, must not shadow each other.
            if previous.value != field.value and (key in MATRIX_KEYS or _is_distortion_key(key) or "model" in key):
                raise ValueError(f"{previous.label} and {field.label} have different values")

    def _pop_numbers(self, *keys: str) -> list[float]:
        """Return the numbers of the first of `keys` that is present, or an empty list."""
        for key in keys:
            if field := self._fields.pop(key, None):
                return parse_numbers(field.value, field.label)
        return []

    def pop_matrix(self) -> list[float]:
        """Return the camera matrix's elements, or fx, fy, cx and cy."""
        if numbers := self._pop_numbers(*MATRIX_KEYS):
            return numbers
        for keys in _SCALAR_INTRINSICS_KEYS:
            if all(key in self._fields for key in keys):
                return [number for key in keys for number in self._pop_numbers(key)]
        raise ValueError("it has no camera matrix")

    @property
    def pixel_origin(self) -> int:
        """The coordinate of the first pixel's center: 1 for MATLAB, otherwise 0."""
        return int(self._is_matlab)

    def pop_size(self) -> Size | None:
        """Return (height, width), or None if the size is absent or zero."""
        sides = self._pop_numbers("resolution", "imagesize", "cameraresolution")
        if self._is_matlab:
            sides.reverse()
        sides = sides or self._pop_numbers("imagewidth", "width") + self._pop_numbers("imageheight", "height")
        for keys in _SIZE_KEY_PAIRS:
            if not sides and all(key in self._fields for key in keys):
                sides = self._pop_numbers(keys[0]) + self._pop_numbers(keys[1])
        if not any(sides):
            return None
        if len(sides) != 2 or not all(side.is_integer() and side > 0 for side in sides):
            values = ", ".join(f"{side:g}" for side in sides[:4])
            raise ValueError(f"width and height must be two positive integers, got {values}")
        return int(sides[1]), int(sides[0])

    def pop_roi(self) -> tuple[Box, Size]:
        """Return CameraInfo's region of interest and its (vertical, horizontal) binning. Absent values are 0."""
        roi_field = self._fields.pop("roi", None)
        # A list under this key is the valid region from cv2.getOptimalNewCameraMatrix, which crops nothing.
        roi = CalibrationFields(roi_field.value if roi_field and isinstance(roi_field.value, dict) else {})
        if "xoffset" not in roi._fields and "yoffset" not in roi._fields:
            roi = CalibrationFields({})
        top, left, height, width = map(roi._pop_unsigned_integer, ("yoffset", "xoffset", "height", "width"))
        binning = self._pop_unsigned_integer("binningy"), self._pop_unsigned_integer("binningx")
        return (top, left, height, width), binning

    def _pop_unsigned_integer(self, key: str) -> int:
        field = self._fields.get(key)
        number, *extra_numbers = self._pop_numbers(key) or [0.0]
        if field and (extra_numbers or not number.is_integer() or not 0 <= number < 2**32):
            raise ValueError(f"{field.label} must be a 32-bit unsigned integer, got {field.value!r:.40}")
        return int(number)

    def pop_distortion(self) -> tuple[list[float], str]:
        """Return the distortion coefficients in OpenCV's order, and the model's name."""
        models = self._pop_models()
        vectors = {
            field.label: self._pop_numbers(key)
            for key, field in list(self._fields.items())
            if _DISTORTION_VECTOR.fullmatch(key)
        }
        named_coefficients = self._pop_named_coefficients()
        has_coefficients = any(map(any, vectors.values())) or any(named_coefficients.values())
        self._check_remaining_fields(check_nested=not (vectors or named_coefficients))

        model_by_kind = {is_fisheye_model(model, has_coefficients): model for model in models}
        if len(model_by_kind) > 1:
            raise ValueError(f"it specifies both {model_by_kind[True]!r} and {model_by_kind[False]!r} as its model")
        model = next(iter(model_by_kind.values()), "")
        if named_coefficients:
            vectors["'k1', 'k2', ..."] = _order_coefficients(named_coefficients, True in model_by_kind)
        coefficients = _merge_vectors(vectors)
        if normalize_model_name(model).removesuffix("fisheye") in RADIAL_MODELS and len(coefficients) <= 2:
            coefficients += [0.0] * (4 - len(coefficients))  # COLMAP's radial models have only k1, or k1 and k2
        return coefficients, model

    def _pop_models(self) -> list[str]:
        """Return every model name that implies either the pinhole or the fisheye distortion model."""
        models = []
        has_distortion_model = any(key in self._fields for key in _DISTORTION_MODEL_KEYS)
        is_realsense = "coeffs" in self._fields
        for key in (*_DISTORTION_MODEL_KEYS, *_CAMERA_MODEL_KEYS, *_FISHEYE_FLAG_KEYS):
            if not (field := self._fields.pop(key, None)):
                continue
            name = str(field.value)[:80]
            if key in _FISHEYE_FLAG_KEYS and name.lower() in _BOOLEANS:
                models.append("fisheye" if _BOOLEANS[name.lower()] else "plumb_bob")
            elif is_realsense and name in REALSENSE_MODELS:
                models.append(REALSENSE_MODELS[name])
            # Next to a distortion model, `model` may be a product name.
            elif is_model_name(name) or not (key in _CAMERA_MODEL_KEYS and has_distortion_model):
                models.append(name)
        if (field := self._fields.get("type")) and is_model_name(str(field.value)):
            models.append(str(field.value))
        models = [model for model in models if normalize_model_name(model) not in NEUTRAL_MODELS]
        # Other spellings of the key, such as `lens` or `calibration_type`, are recognised by their value.
        values = [str(field.value) for key, field in self._fields.items() if _MODEL_KEY_HINT.search(key)]
        return models or [value for value in values if normalize_model_name(value) in FISHEYE_MODELS]

    def _pop_named_coefficients(self) -> dict[str, float]:
        coefficients: dict[str, Any] = {}
        for keys, names in _COEFFICIENT_GROUPS.items():
            if len(numbers := self._pop_numbers(*keys)) > len(names):
                raise ValueError(f"{keys[-1]} distortion has at most {len(names)} coefficients, got {len(numbers)}")
            coefficients |= dict(zip(names, numbers, strict=False))
        for name in _PINHOLE_COEFFICIENTS:
            numbers = self._pop_numbers(name, f"dist{name}", f"distortion{name}")
            if len(numbers) == 1:
                coefficients[name] = numbers[0]
            elif len(numbers) not in (0, 9, 12):  # a stereo calibration's K1 and P1 are matrices
                raise ValueError(f"{name!r} must be one number, got {len(numbers)}")
        return coefficients

    def _check_remaining_fields(self, check_nested: bool) -> None:
        """Raise for an unconsumed field that describes distortion, at any depth if `check_nested` is True."""
        pending = list(self._fields.items())
        while pending:
            key, (label, value) = pending.pop()
            if _METADATA_HINT.search(key):
                continue
            enables_fisheye = "fisheye" in key and _BOOLEANS.get(str(value).lower(), False)
            if enables_fisheye or (_is_distortion_key(key) and not _is_empty(value)):
                raise ValueError(
                    f"the distortion key {label} is not understood; use top-level 'distortion_coefficients' in "
                    "OpenCV's order, and 'distortion_model'"
                )
            if check_nested and isinstance(value, dict):
                pending += [(normalize_key(name), _Field(repr(name), child)) for name, child in value.items()]
            elif check_nested and isinstance(value, list):
                pending += [("", _Field(label, child)) for child in value if not isinstance(child, str)]


def _order_coefficients(coefficients: dict[str, float], fisheye: bool) -> list[float]:
    """Return named `coefficients` as the shortest OpenCV vector that holds them all."""
    names: Sequence[str] = _FISHEYE_COEFFICIENTS if fisheye else _PINHOLE_COEFFICIENTS
    if extra_names := [name for name, value in coefficients.items() if value and name not in names]:
        raise ValueError(f"the fisheye model has only k1 to k4, got {extra_names[0]!r}")
    if not fisheye and coefficients.get("k4") and "k5" not in coefficients:
        raise ValueError("'k4' without 'k5' and 'k6' is ambiguous; for a fisheye, add 'distortion_model: equidistant'")
    used_count = max((index + 1 for index, name in enumerate(names) if name in coefficients), default=0)
    length = next(length for length in (4, 5, 8, 12, 14) if length >= used_count)
    return [coefficients.get(name, 0.0) for name in names[:length]]


def _merge_vectors(vectors: dict[str, list[float]]) -> list[float]:
    """Return the longest of `vectors`, which must be equal up to trailing zeros."""
    longest_label = max(vectors, key=lambda label: len(vectors[label]), default="")
    longest = vectors.get(longest_label, [])
    for label, vector in vectors.items():
        if vector and vector + [0.0] * (len(longest) - len(vector)) != longest:
            raise ValueError(f"{longest_label} and {label} specify different distortion coefficients")
    return longest
