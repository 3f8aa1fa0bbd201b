"""Convert HDR (PQ, HLG) and wide-gamut RGB to 8-bit sRGB.

FFmpeg's `scale` filter can do this too, but spends 6 to 12 CPU seconds on its lookup table for each video.
"""

from collections.abc import Sequence
from functools import cache, reduce

import cv2
import numpy as np

# Code points of ITU-T H.273, which FFmpeg and HEIF share.
PQ_TRANSFER, HLG_TRANSFER = 16, 18
HDR_TRANSFERS = (PQ_TRANSFER, HLG_TRANSFER)
BT709_PRIMARIES, UNSPECIFIED, BT2020_PRIMARIES = 1, 2, 9
_P3_CHROMATICITIES = (0.68, 0.32), (0.265, 0.69), (0.15, 0.06)
WIDE_GAMUT_CHROMATICITIES = {  # (x, y) of red, green and blue
    BT2020_PRIMARIES: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)),
    11: _P3_CHROMATICITIES,  # DCI-P3
    12: _P3_CHROMATICITIES,  # Display P3
}
_SRGB_CHROMATICITIES = (0.64, 0.33), (0.3, 0.6), (0.15, 0.06)
_D65_CHROMATICITY = 0.3127, 0.329

REFERENCE_WHITE_NITS = 203  # diffuse white in HDR (ITU-R BT.2408). It is 1 in linear light
PQ_PEAK_NITS, HLG_PEAK_NITS = 10_000, 1000
HLG_SYSTEM_GAMMA = 1.2  # for a display of HLG_PEAK_NITS
KNEE = 0.6  # linear light above this is compressed, and approaches 1 asymptotically
_CODE_COUNT = 2**16
_STRIP_PIXELS = 2**16  # bounds the float32 intermediates, so that they stay in the CPU cache


def needs_conversion(transfer: int, primaries: int) -> bool:
    """Return whether RGB with the H.273 codes `transfer` and `primaries` is HDR or has a wide gamut."""
    return transfer in HDR_TRANSFERS or primaries in WIDE_GAMUT_CHROMATICITIES


def convert_to_srgb(rgb: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Tone-map and gamut-convert an image. The curve is fixed, so equal colors stay equal across video frames.

    Args:
        rgb: (H, W, 3) uint16, full-range non-linear RGB.
        transfer: The H.273 transfer characteristics. Any but PQ and HLG is treated as sRGB.
        primaries: The H.273 color primaries. For HDR, unspecified means BT.2020.

    Returns:
        (H, W, 3) uint8 sRGB.
    """
    if transfer in HDR_TRANSFERS and primaries == UNSPECIFIED:
        primaries = BT2020_PRIMARIES
    rgb_to_xyz = _compute_rgb_to_xyz(WIDE_GAMUT_CHROMATICITIES.get(primaries, _SRGB_CHROMATICITIES))
    gamut_matrix = np.linalg.solve(_compute_rgb_to_xyz(_SRGB_CHROMATICITIES), rgb_to_xyz)
    srgb = np.empty(rgb.shape, np.uint8)
    strip_height = max(_STRIP_PIXELS // rgb.shape[1], 1)
    for top in range(0, len(rgb), strip_height):
        linear: np.ndarray = cv2.LUT(rgb[top : top + strip_height], _build_decoding_table(transfer))
        channels: Sequence[np.ndarray] = cv2.split(cv2.transform(linear, gamut_matrix))
        gain: np.ndarray | float = 1.0
        if transfer == HLG_TRANSFER:  # scene light to display light (the OOTF of ITU-R BT.2100)
            luminance: np.ndarray = cv2.transform(linear, rgb_to_xyz[1:2])
            gain = luminance ** (HLG_SYSTEM_GAMMA - 1) * (HLG_PEAK_NITS / REFERENCE_WHITE_NITS)
        if transfer in HDR_TRANSFERS:  # one gain for all three channels preserves hue and saturation
            peak: np.ndarray = reduce(np.maximum, channels)
            highlight_gain = _compute_highlight_gain(peak * gain)
            gain = highlight_gain * gain
        gain = gain * (_CODE_COUNT - 1)
        channel_codes = [_quantize_linear(channel * gain) for channel in channels]
        codes = cv2.merge(channel_codes)
        srgb[top : top + strip_height] = cv2.LUT(codes, _build_srgb_encoding_table())
    return srgb


def _quantize_linear(values: np.ndarray) -> np.ndarray:
    return values.clip(0, _CODE_COUNT - 1).astype(np.uint16)


def _compute_highlight_gain(peak: np.ndarray) -> np.ndarray:
    """Return the factor that maps `peak`, in linear light, below 1. It is 1 up to KNEE."""
    excess: np.ndarray = np.maximum(peak - KNEE, 0)
    compressed_excess: np.ndarray = (1 - KNEE) * excess / (excess + (1 - KNEE))
    return (KNEE + compressed_excess) / (KNEE + excess)


def _compute_rgb_to_xyz(chromaticities: tuple[tuple[float, float], ...]) -> np.ndarray:
    """Return the (3, 3) matrix from linear RGB with `chromaticities` and a D65 white point to CIE XYZ."""
    columns = [(x / y, 1, (1 - x - y) / y) for x, y in (*chromaticities, _D65_CHROMATICITY)]
    xyz: np.ndarray = np.array(columns).T
    primaries: np.ndarray = xyz[:, :3]
    white: np.ndarray = xyz[:, 3]
    scales: np.ndarray = np.linalg.solve(primaries, white)
    return primaries * scales


@cache
def _build_decoding_table(transfer: int) -> np.ndarray:
    """Return the float32 linear light of each 16-bit code: scene light in [0, 1] for HLG, otherwise display light."""
    signal: np.ndarray = np.linspace(0, 1, _CODE_COUNT)
    if transfer == PQ_TRANSFER:  # SMPTE ST 2084
        root: np.ndarray = signal ** (32 / 2523)
        numerator: np.ndarray = np.maximum(root - 107 / 128, 0)
        denominator: np.ndarray = 2413 / 128 - 2392 / 128 * root
        linear: np.ndarray = (numerator / denominator) ** (8192 / 1305)
        linear *= PQ_PEAK_NITS / REFERENCE_WHITE_NITS
    elif transfer == HLG_TRANSFER:  # ITU-R BT.2100
        exponent: np.ndarray = (signal - 0.55991073) / 0.17883277
        upper_segment: np.ndarray = (np.exp(exponent) + 0.28466892) / 12
        linear = np.where(signal <= 0.5, signal**2 / 3, upper_segment)
    else:
        upper_segment = ((signal + 0.055) / 1.055) ** 2.4
        linear = np.where(signal <= 0.04045, signal / 12.92, upper_segment)
    return linear.astype(np.float32)


@cache
def _build_srgb_encoding_table() -> np.ndarray:
    """Return the uint8 sRGB code of each 16-bit linear value."""
    linear: np.ndarray = np.linspace(0, 1, _CODE_COUNT)
    upper_segment: np.ndarray = 1.055 * linear ** (1 / 2.4) - 0.055
    signal: np.ndarray = np.where(linear <= 0.0031308, 12.92 * linear, upper_segment)
    return np.rint(255 * signal).astype(np.uint8)
