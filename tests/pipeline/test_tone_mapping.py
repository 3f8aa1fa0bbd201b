"""HDR and wide-gamut input, encoded here from known sRGB colors with the formulas of ITU-R BT.2100 and BT.2087."""

from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from thirdeye.pipeline.media.images import read_image
from thirdeye.pipeline.media.tone_mapping import HLG_TRANSFER, PQ_TRANSFER, convert_to_srgb
from thirdeye.pipeline.media.video import Video

SDR_TRANSFER, PATCH_SIDE = 1, 32
COLORS = np.array([[(180, 60, 60), (70, 150, 70), (55, 65, 160), (128, 128, 128), (30, 30, 30), (200, 160, 40)]])
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
LUMA_WEIGHTS = {1: np.array([0.2126, 0.7152, 0.0722]), 9: np.array([0.2627, 0.678, 0.0593])}  # by H.273 matrix code


def encode_signal(linear, transfer):
    """Encode BT.2020 display light, in which 1 is diffuse white, to a signal in [0, 1]."""
    if transfer == PQ_TRANSFER:
        power = (linear * 203 / 10000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == HLG_TRANSFER:
        display = linear * 203 / 1000
        scene = display * (display @ LUMA_WEIGHTS[9])[..., None] ** (-0.2 / 1.2)
        upper_segment = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper_segment)
    return 1.055 * linear ** (1 / 2.4) - 0.055


def encode_patches(transfer):
    linear = ((COLORS / 255 + 0.055) / 1.055) ** 2.4 @ BT709_TO_BT2020.T
    return encode_signal(linear, transfer).repeat(PATCH_SIDE, 0).repeat(PATCH_SIDE, 1)


def sample_patches(rgb):
    return rgb[PATCH_SIDE // 2 :: PATCH_SIDE, PATCH_SIDE // 2 :: PATCH_SIDE].astype(int)


def write_video(path, signal, transfer, primaries=9, matrix=9, full_range=False, codec="ffv1"):
    """Write `signal` as one 10-bit YCbCr frame. An unspecified `matrix` (2) is encoded with BT.2020's."""
    weights = LUMA_WEIGHTS.get(matrix, LUMA_WEIGHTS[9])
    luma = signal @ weights
    chroma = [(signal[::2, ::2, index] - luma[::2, ::2]) / (2 - 2 * weights[index]) for index in (2, 0)]
    luma_offset, luma_scale, chroma_scale = (0, 1023, 1023) if full_range else (64, 876, 896)
    planes = [luma_offset + luma_scale * luma, *(512 + chroma_scale * plane for plane in chroma)]
    frame = av.VideoFrame(luma.shape[1], luma.shape[0], "yuv420p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        padding = plane.line_size // 2 - values.shape[1]
        plane.update(np.pad(np.rint(values).astype("<u2"), [(0, 0), (0, padding)]).tobytes())
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 30, width=frame.width, height=frame.height, pix_fmt="yuv420p10le")
        for target in frame, stream.codec_context:
            target.color_trc, target.color_primaries = transfer, primaries
            target.colorspace, target.color_range = matrix, 1 + full_range
        container.mux([*stream.encode(frame), *stream.encode()])


@pytest.mark.parametrize("transfer", [PQ_TRANSFER, HLG_TRANSFER, SDR_TRANSFER])
@pytest.mark.parametrize(("matrix", "full_range"), [(9, False), (9, True), (1, False)])
def test_bt2020_video_decodes_to_source_colors(transfer, matrix, full_range):
    write_video("a.mkv", encode_patches(transfer), transfer, matrix=matrix, full_range=full_range)
    (frame,) = Video(Path("a.mkv"))
    assert sample_patches(frame.rgb) == pytest.approx(COLORS, abs=3)


def test_hdr_video_defaults_to_bt2020():
    write_video("a.mkv", encode_patches(PQ_TRANSFER), PQ_TRANSFER, primaries=2, matrix=2)
    (frame,) = Video(Path("a.mkv"))
    assert sample_patches(frame.rgb) == pytest.approx(COLORS, abs=3)


@pytest.mark.parametrize("full_range", [False, True])
def test_sdr_video_uses_matrix_and_range_flags(full_range):
    signal = (COLORS / 255).repeat(PATCH_SIDE, 0).repeat(PATCH_SIDE, 1)
    write_video("a.mkv", signal, SDR_TRANSFER, primaries=1, matrix=1, full_range=full_range)
    (frame,) = Video(Path("a.mkv"))
    assert sample_patches(frame.rgb) == pytest.approx(COLORS, abs=3)


@pytest.mark.parametrize("transfer", [PQ_TRANSFER, HLG_TRANSFER])
def test_hdr_heic_decodes_to_source_colors(transfer):
    pillow_heif.register_heif_opener()
    image = Image.fromarray(np.rint(255 * encode_patches(transfer)).astype(np.uint8))
    image.save("a.heic", quality=-1, transfer_characteristics=transfer, color_primaries=9, matrix_coefficients=9)
    assert sample_patches(read_image(Path("a.heic"))) == pytest.approx(COLORS, abs=8)  # 8-bit PQ is coarse


def test_hdr_avif_decodes_to_source_colors():
    Image.fromarray(np.rint(255 * encode_patches(PQ_TRANSFER)).astype(np.uint8)).save("sdr.avif", quality=100)
    content = Path("sdr.avif").read_bytes()
    offset = content.index(b"nclx") + 4  # the color box starts with the primaries and the transfer, as two uint16
    Path("hdr.avif").write_bytes(content[:offset] + bytes([0, 9, 0, PQ_TRANSFER]) + content[offset + 4 :])
    # Pillow rounds the signal to 8 bits twice more, in YCbCr and in RGB. Without tone mapping, the error is over 25.
    assert np.abs(sample_patches(read_image(Path("hdr.avif"))) - COLORS).mean() < 5
    assert np.abs(sample_patches(read_image(Path("sdr.avif"))) - COLORS).mean() > 25
    assert np.array_equal(read_image(Path("sdr.avif")), np.asarray(Image.open("sdr.avif")))


@pytest.mark.parametrize("transfer", [PQ_TRANSFER, HLG_TRANSFER])
def test_highlights_are_compressed_not_clipped(transfer):
    signal = encode_signal(np.array([[1.0, 2, 4]])[..., None].repeat(3, 2), transfer)
    srgb = convert_to_srgb(np.rint(65535 * signal).astype(np.uint16), transfer, 9)[0].astype(int)
    assert 225 < srgb[0, 0] < srgb[1, 0] < srgb[2, 0] < 255 and np.ptp(srgb, axis=1).max() == 0
