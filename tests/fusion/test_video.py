"""Video decoding, encoding, temporal filtering and training on clips."""

import json
import os
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import thirdeye
from thirdeye.common.errors import DataError
from thirdeye.fusion.data.training_set import open_training_set, plan_batches
from thirdeye.fusion.prediction.temporal import TemporalFilter
from thirdeye.fusion.runs.recipe import load_recipe
from thirdeye.pipeline import rendering
from thirdeye.pipeline.cache.cache import Cache
from thirdeye.pipeline.media.video import Video

SIZE = (96, 160)


@pytest.fixture(scope="module")
def street_views():
    street = rendering.build_scene("street", 0)
    return [rendering.render(street, street.camera(frame / 150), SIZE) for frame in range(12)]


def test_temporal_filter_smooths_without_lag_and_resets_at_cut(street_views):
    temporal_filter, errors = TemporalFilter(street_views[0].intrinsics, SIZE), []
    for index, view in enumerate(street_views):
        assert temporal_filter.track_frame(view.rgb) == (index > 0)
        log_depth = np.log(view.depth.clip(max=80))
        errors.append(
            np.median((temporal_filter.smooth_depth(log_depth + 0.05 * (-1) ** index) - log_depth)[view.depth < 15])
        )
    # Near depth decreases by 3% per frame, so an uncompensated moving average would lag by 10%.
    assert np.abs(np.diff(errors[4:])).mean() < 0.04 and abs(np.mean(errors[-4:])) < 0.02
    room_scene = rendering.build_scene("room", 0)
    room_view = rendering.render(room_scene, room_scene.camera(0), SIZE)
    assert not temporal_filter.track_frame(room_view.rgb)
    assert np.array_equal(temporal_filter.smooth_depth(log_depth + 0.05), log_depth + 0.05)


def test_predict_writes_all_frames_with_one_depth_scale(cli, trained_run, street_views):
    for name, codec in ("clip é.MP4", "mp4v"), ("truncated.avi", "MJPG"):
        writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*codec), 24, SIZE[::-1])
        for view in street_views:
            writer.write(view.rgb[..., ::-1])
        writer.release()
    content = Path("truncated.avi").read_bytes()
    Path("truncated.avi").write_bytes(content[: len(content) // 2])
    Path("empty.mov").touch()
    message = cli.fails(
        "predict truncated.avi empty.mov", Path("clip é.MP4"), "--out out --format npy,png16,color --run", trained_run
    )
    assert "of its 0.50 seconds" in message and "Cannot read empty.mov" in message
    metadata = json.loads(Path("out/clip é.depth.json").read_text())
    color_video = cv2.VideoCapture("out/clip é.color.mp4")
    assert metadata["frames"] == color_video.get(cv2.CAP_PROP_FRAME_COUNT) == 12
    assert color_video.get(cv2.CAP_PROP_FPS) == 24
    for index in range(12):
        quantized = np.asarray(Image.open(f"out/clip é/{index:06d}.depth.png"))
        np.testing.assert_allclose(
            quantized / metadata["png16_units_per_metre"], np.load(f"out/clip é/{index:06d}.npy"), atol=0.002
        )


def test_clips_require_enough_video_frames(cli):
    cli("extract --dataset scenes --kinds street --scenes 10 --clip 2 --size 32x64 --preset none")
    cache = Cache.open("store/scenes.zarr")
    rows, recipe = cache.list_frames("train"), load_recipe(batch_size=2, clips=1)
    for videos, frame_count in ({rows[0].sequence}, 2), ({row.sequence for row in rows}, 6):
        (specs,) = plan_batches([open_training_set(cache, {}, videos=videos)], recipe, 0, 1)
        assert len(specs) == frame_count


def test_training_on_clips_enables_video_memory(cli, cache, trained_run, street_views):
    cli("extract --dataset scenes --kinds street --scenes 1 --clip 5 --size 32x64 --preset classical")
    training_sets = [
        open_training_set(source, source.manifest.cues) for source in map(Cache.open, (cache, "store/scenes.zarr"))
    ]
    epoch = list(plan_batches(training_sets, load_recipe(batch_size=5, clips=1), 0, 7))
    assert sorted(map(len, epoch)) == [5] * 6 + [15]
    clips = max(epoch, key=len)
    for first, middle, last in zip(clips[:5], clips[5:10], clips[10:], strict=True):
        assert [spec.row.position for spec in (first, middle)] == [
            max(last.row.position - offset, 75) for offset in (2, 1)
        ]
        assert (first.clip_index, last.clip_index, first.mirror, first.seed) == (0, 2, last.mirror, last.seed)
    Path("clips.toml").write_text("clips = 1")
    command = "train --recipe clips.toml --epochs 1 --run mixed --cache store/photos.zarr --cache store/scenes.zarr"
    assert cli.json(command)["frames"] == 35
    for run, has_memory in ("mixed", True), (trained_run, False):
        first, second = thirdeye.load(run).video([cv2.resize(street_views[0].rgb, (64, 32))] * 2, temporal_filter=False)
        assert np.array_equal(first.depth, second.depth) != has_memory
    cli("extract --dataset scenes --specialist blur=classical")
    assert "differ in blur" in cli.fails("train --cache store/photos.zarr --cache store/scenes.zarr")


def write_video(path, times, size=(48, 64), codec="libx264", rotation=0, aspect=1):
    """Write frames of gray level 20 * index with a white top-left corner. `times` are in units of 1/30 s."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 30, {"bf": "0"})
        (stream.codec_context.height, stream.codec_context.width), stream.codec_context.pix_fmt = size, "yuv444p"
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, time in enumerate(times):
            rgb = np.full((*size, 3), 20 * index, np.uint8)
            rgb[:8, :8] = 255
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.parametrize(("size", "codec"), [((48, 64), "h264"), ((97, 129), "vp9")])
def test_color_video_preserves_size_and_timing(cli, trained_run, size, codec):
    write_video("a.mp4", times := [0, 1, 2, 6, 12, 13], size)
    (metadata,) = cli.json("predict a.mp4 --out o --run", trained_run)["inputs"]
    assert metadata["times"] == pytest.approx(np.divide(times, 30), abs=1e-5)
    with av.open("o/a.color.mp4") as container:
        assert container.streams.video[0].codec_context.name == codec
        frames = [
            (frame.height, frame.width, frame.format.name, round(30 * frame.time)) for frame in container.decode()
        ]
    assert frames == [(*size, "yuv420p", time) for time in times]


def test_applies_rotation_and_sample_aspect_ratio():
    write_video("a.mp4", [0], rotation=90, aspect=2)
    (frame,) = Video(Path("a.mp4"))
    assert frame.rgb.shape == (128, 48, 3) and frame.rgb[-15:, :7].min() > 200 > frame.rgb[:100].max()


def test_rerun_on_trimmed_video_removes_stale_frames(cli, trained_run):
    name = Path(os.fsdecode(b"caf\xe9.mp4"))
    for start, frame_count in (0, 12), (-7, 5):  # players skip the frames that an edit list puts before the start
        write_video("a.mp4", range(start, start + 12))
        Path("a.mp4").rename(name)
        cli("predict", name, "--out o --run", trained_run)
        assert len(list(Path("o", name.stem).glob("*.npy"))) == frame_count
    Path("o", name.stem, "000007.npy").write_text("user data")
    assert "000007.npy" in cli.fails("predict", name, "--out o --run", trained_run)


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_rejects_truncated_video(suffix):
    write_video(path := Path(f"a.{suffix}"), range(12), (96, 128), "ffv1")
    assert len(list(Video(path))) == 12
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(DataError, match="truncated"):
        list(Video(path))
