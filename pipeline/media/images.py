"""Decode images to upright sRGB, and read their EXIF focal length."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import IFD, Base

from ...common.errors import DataError
from ...common.geometry.images import ASPECT_RATIO_TOLERANCE, MAX_FIELD_OF_VIEW, Size, compute_field_of_view
from .files import translate_read_errors
from .tone_mapping import HDR_TRANSFERS, UNSPECIFIED, convert_to_srgb

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")
MAX_PIXELS = 250_000_000
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, MAX_PIXELS)

SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
FULL_FRAME_DIAGONAL = math.hypot(36, 24)  # millimetres
MILLIMETRES_PER_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}  # by EXIF FocalPlaneResolutionUnit
MIN_SENSOR_WIDTH, APS_C_SENSOR_WIDTH = 3.0, 21.0  # millimetres along the longer side
MIN_NATIVE_SIDE = 3000  # pixels along the longer side, for cameras with sensors smaller than APS-C


def make_size_limit_error(path: Path, limit: int) -> DataError:
    """Return the error for the file `path`, which has more than `limit` pixels."""
    return DataError(f"{path} has more than {limit // 10**6} megapixels. Downscale it.")


@contextmanager
def open_image(path: Path, description: str = "an image") -> Iterator[Image.Image]:
    """Open an image without decoding its pixels.

    Args:
        path: The image file.
        description: The expected content, for error messages.

    Raises:
        DataError: The image exceeds MAX_PIXELS, or decoding fails, including inside the `with` block.
    """
    with translate_read_errors(path, description):
        try:
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise make_size_limit_error(path, MAX_PIXELS)
                yield image
        except Image.DecompressionBombError as error:
            raise make_size_limit_error(path, MAX_PIXELS) from error
        except Image.UnidentifiedImageError as error:
            raise ValueError("it is empty, damaged or in an unsupported format") from error


def _read_exif(image: Image.Image) -> Image.Exif:
    return Image.Image.getexif(image)  # the base method reads only the header; PNG's override decodes the pixels


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, from 1 (upright) to 8. Codes 5 to 8 transpose the image."""
    code = _read_exif(image).get(Base.Orientation, 1)
    return code if code in range(1, 9) else 1


def apply_orientation(pixels: np.ndarray, code: int) -> np.ndarray:
    """Apply the EXIF orientation `code` to `pixels`, (H, W, ...)."""
    flipped = np.flip(pixels, {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}[code])
    return flipped.swapaxes(0, 1) if code > 4 else flipped


def load_upright(image: Image.Image) -> Image.Image:
    """Load `image` and apply its EXIF orientation, without copying it if it is already upright."""
    image.load()
    return ImageOps.exif_transpose(image) if image.getexif().get(Base.Orientation, 1) != 1 else image


def get_upright_size(image: Image.Image) -> Size:
    """Return the (height, width) of `image` after applying its EXIF orientation."""
    is_transposed = image.format != "TIFF" and read_orientation(image) > 4  # Pillow already orients a TIFF
    return (image.width, image.height) if is_transposed else (image.height, image.width)


def read_image_size(path: Path) -> Size:
    """Return the upright (height, width) of the image at `path`, reading only its header."""
    with open_image(path) as image:
        return get_upright_size(image)


def read_image(path: Path) -> np.ndarray:
    """Return the image at `path` as upright (H, W, 3) uint8 RGB, composited on white."""
    with open_image(path) as image:
        return composite_on_white(decode_image(image))[0]


def get_raw_mode(image: Image.Image) -> str:
    """Return Pillow's raw mode of `image`, such as `RGB;16B`. It is empty after decoding."""
    return " ".join(str(tile.args) for tile in getattr(image, "tile", ()))


def has_16_bits(image: Image.Image) -> bool:
    """Return whether `image` stores at least 16 bits per channel."""
    return image.mode.startswith("I") or (image.format in ("PNG", "TIFF") and ";16" in get_raw_mode(image))


def _read_color_codes(image: Image.Image) -> tuple[int, int]:
    """Return the H.273 transfer characteristics and color primaries of a HEIF or AVIF `image`."""
    if profile := image.info.get("nclx_profile"):
        return profile["transfer_characteristics"], profile["color_primaries"]
    if image.format == "AVIF" and (filename := getattr(image, "filename", "")):  # Pillow does not expose its codes
        import av  # imported lazily: other formats do not need it

        # Pillow decodes some files that FFmpeg cannot open.
        with (
            suppress(av.FFmpegError),
            open(filename, "rb") as file,
            av.open(BytesIO(file.read()), "r", "mov") as container,
        ):
            for stream in container.streams.video[:1]:
                return stream.codec_context.color_trc, stream.codec_context.color_primaries
    return UNSPECIFIED, UNSPECIFIED


def decode_image(image: Image.Image) -> np.ndarray:
    """Decode `image` to upright (H, W, C) uint8 or uint16: gray, RGB or RGBA. PQ and HLG are tone-mapped to sRGB.

    Raises:
        ValueError: The pixels are floating-point or corrupt.
    """
    if image.mode == "F":
        raise ValueError("its pixels are floats of unknown range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        return np.asarray(load_upright(image)).clip(0, 65535).astype(np.uint16)[..., None]
    if has_16_bits(image) and image.mode in ("RGB", "RGBA") and (filename := getattr(image, "filename", "")):
        # Pillow keeps only the high byte of 16-bit color. OpenCV, like Pillow, already orients a TIFF.
        if (bgr := cv2.imdecode(np.fromfile(filename, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
            raise ValueError("it is damaged")
        return apply_orientation(
            bgr[..., [2, 1, 0, 3][: bgr.shape[2]]], 1 if image.format == "TIFF" else read_orientation(image)
        )
    transfer, primaries = _read_color_codes(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    image = load_upright(image)
    pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    if transfer in HDR_TRANSFERS:
        return np.dstack([convert_to_srgb(pixels[..., :3] * np.uint16(257), transfer, primaries), pixels[..., 3:]])
    return pixels


def composite_on_white(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Convert `pixels` from `decode_image` to 8 bits and composite them on a white background.

    Returns:
        (H, W, 3) uint8 RGB, and an (H, W) bool mask of opaque pixels, which is None if all are fully opaque.
    """
    color, alpha = pixels[..., :3], pixels[..., 3:]
    if pixels.dtype == np.uint16:
        alpha = (alpha // 257).astype(np.uint8)
        # A 10-bit or 12-bit sensor uses only the low bits, and the header does not record the bit depth.
        max_value = int(color.max(where=alpha > 0 if alpha.size else True, initial=0))
        bits = next(bits for bits in SENSOR_BIT_DEPTHS if max_value < 2**bits)
        color = (color >> (bits - 8)).astype(np.uint8)
    rgb = np.ascontiguousarray(np.broadcast_to(color, (*color.shape[:2], 3)))
    if not alpha.size or alpha.min() == 255:
        return rgb, None
    background = Image.new("RGB", (rgb.shape[1], rgb.shape[0]), "white")
    background.paste(Image.fromarray(rgb), mask=Image.fromarray(alpha[..., 0]))
    return np.asarray(background), alpha[..., 0] > 127


def read_exif_focal(image: Image.Image) -> float | None:
    """Return the EXIF focal length in pixels of `image`, or None if it is absent or may predate a crop or resize."""
    tags = dict(_read_exif(image)) | _read_exif(image).get_ifd(IFD.Exif)
    long_side = max(image.size)

    def get_positive_tag(tag: Base) -> float:
        try:
            return value if 0 < (value := float(tags[tag])) < math.inf else 0
        except KeyError, TypeError, ValueError:  # cameras write zeros, text and 0/0 for unknown values
            return 0

    exif_sides = sorted([get_positive_tag(Base.ExifImageWidth), get_positive_tag(Base.ExifImageHeight)])
    scale = long_side / (exif_sides[1] or long_side)
    diagonal = math.hypot(*image.size)
    if exif_sides[0] and abs(exif_sides[0] * scale / min(image.size) - 1) > ASPECT_RATIO_TOLERANCE:  # cropped
        if not set(exif_sides) & set(image.size):
            return None  # cropped and possibly resized
        scale, diagonal = 1, math.hypot(*exif_sides)

    if focal_35mm := get_positive_tag(Base.FocalLengthIn35mmFilm):
        focal = focal_35mm * diagonal / FULL_FRAME_DIAGONAL
    else:
        unit_millimetres = MILLIMETRES_PER_UNIT.get(tags.get(Base.FocalPlaneResolutionUnit, 2), math.inf)
        pixels_per_millimetre = get_positive_tag(Base.FocalPlaneXResolution) / unit_millimetres * scale
        sensor_width = long_side / pixels_per_millimetre if pixels_per_millimetre else 0
        # Editors that downscale update the size tags but not the resolution, which then implies too small a sensor.
        may_be_downscaled = exif_sides[1] <= long_side < MIN_NATIVE_SIDE and sensor_width < APS_C_SENSOR_WIDTH
        focal = (
            0
            if sensor_width < MIN_SENSOR_WIDTH or may_be_downscaled
            else get_positive_tag(Base.FocalLength) * pixels_per_millimetre
        )
    return focal if focal and compute_field_of_view(long_side, focal) <= MAX_FIELD_OF_VIEW else None
