"""The names that calibration tools give to OpenCV's pinhole and fisheye models."""

import re

# These name a projection, or nothing, and so are compatible with either distortion model. Kalibr's fisheye is a
# "pinhole" camera with "equidistant" distortion.
NEUTRAL_MODELS = {"", "none", "null", "pinhole", "simplepinhole", "perspective", "rectified"}
RADIAL_MODELS = {"radial", "simpleradial"}
# Despite its name, librealsense projects "Inverse Brown Conrady" with the forward polynomial and deprojects it by
# iteration. It and "Modified Brown Conrady" differ from OpenCV only in evaluating the tangential terms after the
# radial scaling: under 0.1 pixels for a D455.
PINHOLE_MODELS = RADIAL_MODELS | {
    *("plumbbob", "rationalpolynomial", "rational", "opencv", "fullopencv", "opencvpinhole", "standard"),
    *("radtan", "radtan4", "radtan5", "radtan8", "radialtangential", "pinholeradtan", "pinholeradtan8"),
    *("brown", "brownconrady", "inversebrownconrady", "modifiedbrownconrady"),
}
FISHEYE_MODELS = {
    *("fisheye", "opencvfisheye", "cvfisheye", "radialfisheye", "simpleradialfisheye", "fisheye4"),
    *("equidistant", "equidistant4", "equi", "pinholeequi", "pinholeequidistant"),
    *("kannalabrandt", "kannalabrandt4", "kannalabrandt8", "kb4", "kb8"),
}
# Unsupported, except with all-zero coefficients, where they describe a pinhole camera.
IDENTITY_AT_ZERO_MODELS = {"fov", "ftheta", "unknown"}
# librealsense's `rs2_distortion` enum, by value.
REALSENSE_MODELS = {
    "0": "None",
    "1": "Modified Brown Conrady",
    "2": "Inverse Brown Conrady",
    "3": "Ftheta",
    "4": "Brown Conrady",
    "5": "Kannala Brandt4",
}
_UNSUPPORTED_PROJECTION = re.compile(
    "^(ds|mei|e?ucm|fov)$|fisheye|omni|spher|equirect|unified|scaramuzza|theta|panoram"
)


def normalize_model_name(name: str) -> str:
    """Return `name` in lower case, without punctuation or librealsense's enum prefix."""
    return re.sub("[^a-z0-9]", "", name.lower()).removeprefix("rs2").removeprefix("distortion")


def is_model_name(name: str) -> bool:
    """Return whether `name` is a known camera model, supported or not, as opposed to a product name."""
    key = normalize_model_name(name)
    return key in NEUTRAL_MODELS | PINHOLE_MODELS | FISHEYE_MODELS or bool(_UNSUPPORTED_PROJECTION.search(key))


def is_fisheye_model(name: str, has_coefficients: bool) -> bool:
    """Return True if `name` denotes OpenCV's fisheye model, and False for its pinhole model.

    Args:
        name: A camera or distortion model, in any tool's spelling.
        has_coefficients: Whether any distortion coefficient is non-zero.

    Raises:
        ValueError: `name` denotes neither model.
    """
    key = normalize_model_name(name)
    if key in FISHEYE_MODELS:
        return True
    if key in NEUTRAL_MODELS | PINHOLE_MODELS or (key in IDENTITY_AT_ZERO_MODELS and not has_coefficients):
        return False
    raise ValueError(f"model {name!r} is unsupported; calibrate as 'plumb_bob' (pinhole) or 'equidistant' (fisheye)")
