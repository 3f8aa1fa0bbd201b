"""Decoding Image and CompressedImage messages, in the encodings of sensor_msgs/image_encodings.hpp.

Decoders raise ValueError or OSError for a malformed message.
"""

import io
import re
from contextlib import suppress
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from ...media.depth import convert_to_metres
from ...media.images import composite_on_white, has_16_bits

_DEPTH_HEADER_BYTES = 12  # of compressedDepth: an int32 format, then two float32 quantization parameters
_LOSSLESS_CODECS = ("raw", "png", "tiff")


class PixelFormat(NamedTuple):
    """The memory layout of an encoding."""

    dtype: str
    channel_count: int
    rgb_conversion: int | None = None  # OpenCV's code, or None if the pixels are RGB or grayscale


def _build_pixel_formats() -> dict[str, PixelFormat]:
    # OpenCV names a Bayer pattern by its second row.
    bayer_conversions = {
        "rggb": cv2.COLOR_BayerBG2RGB,
        "bggr": cv2.COLOR_BayerRG2RGB,
        "gbrg": cv2.COLOR_BayerGR2RGB,
        "grbg": cv2.COLOR_BayerGB2RGB,
    }
    layouts = {
        "mono": (1, None),
        "rgb": (3, None),
        "bgr": (3, cv2.COLOR_BGR2RGB),
        "rgba": (4, cv2.COLOR_RGBA2RGB),
        "bgra": (4, cv2.COLOR_BGRA2RGB),
        **{f"bayer_{pattern}": (1, conversion) for pattern, conversion in bayer_conversions.items()},
    }
    formats = {
        f"{name}{bit_depth}": PixelFormat(f"u{bit_depth // 8}", *layout)
        for name, layout in layouts.items()
        for bit_depth in (8, 16)
    }
    # OpenCV's matrix types, whose channel order is BGR.
    dtypes = {"8u": "u1", "8s": "i1", "16u": "u2", "16s": "i2", "32s": "i4", "32f": "f4", "64f": "f8"}
    for prefix, dtype in dtypes.items():
        for suffix, name in ("", "mono"), ("1", "mono"), ("3", "bgr"), ("4", "bgra"):
            formats[f"{prefix}c{suffix}"] = PixelFormat(dtype, *layouts[name])
    formats |= dict.fromkeys(("uyvy", "yuv422"), PixelFormat("u1", 2, cv2.COLOR_YUV2RGB_UYVY))
    formats |= dict.fromkeys(("yuyv", "yuv422_yuy2"), PixelFormat("u1", 2, cv2.COLOR_YUV2RGB_YUY2))
    formats["nv12"] = PixelFormat("u1", 1, cv2.COLOR_YUV2RGB_NV12)
    formats["nv21"] = PixelFormat("u1", 1, cv2.COLOR_YUV2RGB_NV21)
    formats["nv24"] = PixelFormat("u1", 1, cv2.COLOR_YUV2RGB_YUY2)  # repacked by _decode_semi_planar
    return formats


PIXEL_FORMATS = _build_pixel_formats()


class Encoding(NamedTuple):
    """How an image message stores its pixels.

    Attributes:
        name: The encoding before compression, such as "16UC1".
        codec: "raw", or the payload's format in lower case, such as "jpeg".
        is_truncated: Whether the payload has 8 bits per channel although `name` has more.
    """

    name: str
    codec: str = "raw"
    is_truncated: bool = False

    def __str__(self) -> str:
        if self.codec == "raw":
            return self.name
        return f"{self.name} compressed as {'8-bit ' if self.is_truncated else ''}{self.codec.upper()}"

    @property
    def pixel_format(self) -> PixelFormat | None:
        """The layout of `name`, or None if it is neither color, grayscale nor depth."""
        return PIXEL_FORMATS.get(self.name.lower())

    @property
    def is_color(self) -> bool:
        """Whether the pixels have more than one channel, or are a Bayer mosaic."""
        return bool(self.pixel_format and self.pixel_format[1:] != (1, None))

    @property
    def is_float(self) -> bool:
        """Whether the pixels are floating-point numbers."""
        return bool(self.pixel_format and self.pixel_format.dtype.startswith("f"))

    @property
    def supports_image(self) -> bool:
        """Whether `decode_color` accepts the encoding. Signed integers have no defined black level."""
        return bool(self.pixel_format and not self.pixel_format.dtype.startswith("i"))

    @property
    def supports_depth(self) -> bool:
        """Whether the pixels are one channel of at least 16 bits, stored without loss."""
        is_wide = self.pixel_format and np.dtype(self.pixel_format.dtype).itemsize > 1 and not self.is_truncated
        return bool(is_wide and not self.is_color and self.codec in _LOSSLESS_CODECS)


def _is_compressed(message: Any) -> bool:
    return hasattr(message, "format")


def _get_payload(message: Any) -> np.ndarray:
    return message.data[_DEPTH_HEADER_BYTES:] if "compressedDepth" in message.format else message.data


def get_encoding(message: Any) -> Encoding:
    """Return the encoding of the Image or CompressedImage `message`. The payload determines the codec."""
    if not _is_compressed(message):
        return Encoding(message.encoding.strip())
    name, _, transport = (field.strip() for field in message.format.partition(";"))
    with suppress(OSError, ValueError), Image.open(io.BytesIO(_get_payload(message))) as image:
        is_wide = image.mode == "F" or has_16_bits(image)
        if name.lower() not in PIXEL_FORMATS:  # the format is only a codec, such as "jpeg"
            layout = "mono" if image.mode.startswith(("L", "I")) else "rgb"
            name = "32FC1" if image.mode == "F" else f"{layout}{16 if is_wide else 8}"
        is_truncated = not is_wide and np.dtype(PIXEL_FORMATS[name.lower()].dtype).itemsize > 1
        return Encoding(name, str(image.format).lower(), is_truncated)
    # The payload is corrupt, or Pillow does not know its codec.
    codec = re.sub(r"compressedDepth|compressed.*", "", transport).strip().lower()
    if not transport and name.lower() in ("jpeg", "jpg", "png"):
        return Encoding("rgb8", name.lower())
    return Encoding(name, codec or "png") if transport else Encoding(name)


def _decompress_pixels(message: Any, encoding: Encoding) -> np.ndarray:
    payload = _get_payload(message)
    with Image.open(io.BytesIO(payload)) as image:
        if image.mode in ("RGB", "RGBA") and has_16_bits(image):  # Pillow would keep only the high byte
            if (bgr := cv2.imdecode(payload, cv2.IMREAD_UNCHANGED)) is None:
                raise ValueError("the payload is corrupt")
            return bgr[..., 2::-1]
        if not (image.mode in ("L", "F") or image.mode.startswith("I")):
            return np.asarray(image.convert("RGB"))
        pixels = np.asarray(image)
    pixels = pixels.astype(pixels.dtype.newbyteorder("="))
    if encoding.name.lower().startswith("bayer"):
        return cv2.cvtColor(pixels, PIXEL_FORMATS[encoding.name.lower()].rgb_conversion or 0)
    return pixels[..., None]


def _get_rows(data: np.ndarray, row_count: int, step: int, row_bytes: int) -> np.ndarray:
    """Return the (row_count, row_bytes) bytes of `data` without row padding."""
    if not 0 < row_bytes <= step or not 0 < row_count * step <= data.size:
        raise ValueError(f"{data.size} bytes with step={step} do not hold {row_count} rows of {row_bytes} bytes")
    return np.ascontiguousarray(data[: row_count * step].reshape(row_count, step)[:, :row_bytes])


def _decode_semi_planar(message: Any, name: str) -> np.ndarray:
    """Return (H, W, 3) RGB from a luma plane followed by a plane of interleaved chroma."""
    height, width, conversion = message.height, message.width, PIXEL_FORMATS[name].rgb_conversion or 0
    row_count = 3 * height if name == "nv24" else 3 * height // 2
    # Some drivers set step to the buffer size divided by the height, instead of the luma plane's stride.
    step = min(message.step, message.data.size // max(row_count, 1))
    if name != "nv24":
        return cv2.cvtColor(_get_rows(message.data, row_count, step, width), conversion)
    luma = _get_rows(message.data, height, step, width)
    chroma = _get_rows(message.data[height * step :], height, 2 * step, 2 * width)
    # OpenCV has no NV24 conversion. With each luma sample repeated, the data is YUY2 of twice the width.
    return cv2.cvtColor(np.stack([luma.repeat(2, axis=1), chroma], axis=-1), conversion)[:, ::2]


def _decode_pixels(message: Any, encoding: Encoding) -> np.ndarray:
    """Return (H, W, 3) RGB or (H, W, 1), in the stored type. Alpha is dropped, since drivers often leave it 0."""
    try:
        if _is_compressed(message):
            return _decompress_pixels(message, encoding)
        if (name := encoding.name.lower()).startswith("nv"):
            return _decode_semi_planar(message, name)
        type_code, channel_count, conversion = PIXEL_FORMATS[name]
        dtype = np.dtype(type_code).newbyteorder(">" if message.is_bigendian else "<")
        rows = _get_rows(message.data, message.height, message.step, message.width * channel_count * dtype.itemsize)
        pixels = rows.view(dtype).astype("f4" if encoding.is_float else type_code)
        pixels = pixels.reshape(message.height, message.width, channel_count)
        return pixels if conversion is None else cv2.cvtColor(pixels, conversion)
    except (cv2.error, SyntaxError, Image.DecompressionBombError, Image.UnidentifiedImageError) as error:
        raise ValueError(f"the data is not a valid image in {encoding}") from error


def decode_color(message: Any) -> np.ndarray:
    """Return the image `message` as (H, W, 3) uint8 RGB."""
    if not (encoding := get_encoding(message)).supports_image:
        raise ValueError(f"{encoding} is not a color or grayscale encoding")
    pixels = _decode_pixels(message, encoding)
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
        if pixels.max() > 1.001:
            raise ValueError(f"an image in {encoding} must be within 0 to 1, but its maximum is {pixels.max():g}")
        pixels = np.rint(255 * pixels.clip(0, 1)).astype(np.uint8)
    return composite_on_white(pixels)[0]


def decode_depth(message: Any, units_per_metre: float) -> np.ndarray:
    """Return the depth `message`, stored in `units_per_metre`, as (H, W) float32 metres with 0 where invalid."""
    if not (encoding := get_encoding(message)).supports_depth:
        raise ValueError(f"{encoding} is not a depth encoding")
    values = _decode_pixels(message, encoding)[..., 0]
    if encoding.is_float and values.dtype.kind != "f":  # quantized inverse depth
        if "compressedDepth" not in message.format:
            raise ValueError(f"{encoding} has integer pixels but no compressedDepth header")
        scale, offset = np.frombuffer(message.data[4:_DEPTH_HEADER_BYTES].tobytes(), "<f4")
        values = np.divide(scale, values - offset, out=np.zeros(values.shape, np.float32), where=values > 0)
    return np.nan_to_num(convert_to_metres(values, units_per_metre), posinf=0, neginf=0).clip(min=0)
