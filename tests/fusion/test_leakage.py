"""Frames that a run trained or validated on are excluded from its scores."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import thirdeye
from thirdeye.common.errors import DataError, RunError
from thirdeye.common.geometry.calibration import Calibration
from thirdeye.fusion.data.selection import TrainingSelection
from thirdeye.fusion.runs.leakage import FRAME_HASHES_FILE, SeenImages, select_unseen_frames
from thirdeye.fusion.runs.run import Run
from thirdeye.pipeline import rendering
from thirdeye.pipeline.cache import Cache
from thirdeye.pipeline.cache.image_hashes import (
    DUPLICATE_DISTANCE,
    MAX_LOCAL_DIFFERENCE,
    compute_signature,
    measure_local_difference,
)

EXTRACT = "extract --dataset folder --root photos"
TRAIN = "train --steps 1 --cache store/photos.zarr"


def convert_to_channels_first(image):
    return np.asarray(image).transpose(2, 0, 1)


def compress_jpeg(image, quality):
    image.save(buffer := io.BytesIO(), "jpeg", quality=quality)
    return Image.open(buffer)


def generate_texture(seed, size=(96, 128)):
    generator = np.random.default_rng(seed)
    coarse = Image.fromarray(generator.integers(0, 256, (6, 8, 3), np.uint8)).resize(size[::-1])
    return (np.asarray(coarse) * 0.8 + generator.integers(0, 30, (*size, 3))).astype(np.uint8)


def draw_object(background, x, side=5):
    rgb = np.array(background)
    rgb[40 : 40 + side, x : x + side] = 255 * (rgb[40 : 40 + side, x : x + side].mean() < 128)
    return Image.fromarray(rgb)


def save_frame(directory, name, image, image_directory="images"):
    depth = Image.fromarray(np.full((image.height, image.width), 2000, np.uint16))
    for path, content in (f"{image_directory}/{name}", image), (f"depth/{Path(name).stem}.png", depth):
        Path(directory, path).parent.mkdir(parents=True, exist_ok=True)
        content.save(Path(directory, path))


def extract_cache(dataset, root, size=(96, 128), **options):
    return Cache.open(thirdeye.extract(dataset, root, preset="none", depth_scale=1000, size=size, **options).cache)


def train_run(cache):
    return Run(thirdeye.train(cache.store.location, steps=1).run)


def move_frames(names, source, target):
    for name in names:
        for kind in "images", "depth":
            Path(f"photos/{source}/{kind}/{name}.png").rename(f"photos/{target}/{kind}/{name}.png")


@pytest.mark.parametrize("seed", range(4))
def test_signature_matches_copies_but_not_a_neighboring_view(seed):
    scene = rendering.build_scene("room", seed)
    image, neighbor = (Image.fromarray(rendering.render(scene, scene.camera(t), (192, 256)).rgb) for t in (0.5, 0.55))
    variants = image, compress_jpeg(image, 60), image.resize((100, 120)), neighbor
    reference, *signatures = (compute_signature(convert_to_channels_first(variant)) for variant in variants)
    assert (np.linalg.norm(reference - signatures, axis=1) < DUPLICATE_DISTANCE).tolist() == [True, True, False]


def test_frames_moved_to_the_test_split_are_not_scored(cli, cache):
    cli(TRAIN, "--run first")
    expected_abs_rel = cli.json("eval --run first")["abs_rel"]
    move_frames(["00", "01"], "train", "test")
    move_frames(["30"], "val", "test")
    cli(EXTRACT, "--drop-missing")
    result = cli.json("eval --run first")
    assert (result["frames"], result["split_frames"], result["abs_rel"]) == (5, 8, pytest.approx(expected_abs_rel))
    assert "3 frames (test/images/00" in result["notes"][0]

    cli(TRAIN, "--run second --init first")
    cli(TRAIN, "--run third --init second")
    cli(TRAIN, "--run fresh")
    shutil.rmtree("first")
    assert [cli.json("eval --run", run)["frames"] for run in ("third", "fresh")] == [5, 8]


def test_seen_frames_are_found_in_other_caches_and_split_files(cli, cache):
    cli(TRAIN)
    Path("other/test/images").mkdir(parents=True)
    shutil.copytree("photos/train/depth", "other/test/depth")
    for path in Path("photos/train/images").iterdir():
        Image.open(path).resize((96, 64)).save(f"other/test/images/{path.stem}.jpg", quality=95)
    cli("extract --dataset folder --root other --preset classical --depth-scale 1000 --size 32x48")
    assert "on every test frame" in cli.fails("eval --cache store/other.zarr")

    Path("test.txt").write_text("00.png\n35.png\n")
    cli(EXTRACT, "--split-file test.txt")
    assert cli.json("eval")["frames"] == 1
    assert "1 of 2" in cli.json("probe")["coverage"]


def test_run_without_stored_hashes_is_checked_against_its_cache(cli, cache):
    cli(TRAIN)
    Path("runs/photos", FRAME_HASHES_FILE).unlink()
    assert cli.json("eval")["notes"] == []
    move_frames(["00"], "train", "test")
    cli(EXTRACT, "--drop-missing")
    result = cli.json("eval")
    assert result["frames"] == 5
    assert "only in part" in result["notes"][1]


def test_no_image_both_trains_and_validates(cli, cache):
    cli(TRAIN, "--run first")
    move_frames(["00", "01"], "train", "val")
    cli(EXTRACT)
    assert cli.json(TRAIN)["frames"] == 28
    assert [cli.json("eval --split val --run", run)["frames"] for run in ("first", "runs/photos")] == [5, 7]
    assert "Excluded from validation, since --init trained on them: 2" in cli(TRAIN, "--init first").stderr


def test_jpeg_reencoded_as_png_is_a_duplicate(cli, cache):
    Image.open("photos/test/images/35.png").save("photos/train/images/duplicate.jpg")
    Image.open("photos/train/images/duplicate.jpg").save("photos/test/images/35.png")
    cli(EXTRACT)
    assert "is the same image as test/images/35" in cli.fails(TRAIN)


def test_subdirectory_trains_as_clips_only_if_it_is_a_video(cli, write_frame):
    for index in range(6):
        write_frame("album", f"holiday/{index}", index)
        write_frame("walk", f"hall/{index}", 0)
        path = f"walk/images/hall/{index}.png"
        Image.fromarray(np.roll(Image.open(path), index, 1)).save(path)
    for name, clips in ("album", False), ("walk", True):
        cli("extract --dataset folder --preset none --depth-scale 1000 --root", name)
        assert Run(cli.json(f"train --steps 1 --cache store/{name}.zarr")["run"]).read_record().clips == clips


def test_moved_project_resumes_and_scores(cli, cache, monkeypatch):
    Path("old").mkdir()
    Path("store").rename("old/store")
    monkeypatch.chdir("old")
    cli(TRAIN, "--run first")
    cli(TRAIN, "--init first")
    expected_abs_rel = cli.json("eval")["abs_rel"]
    monkeypatch.chdir("..")
    Path("old").rename("new")
    monkeypatch.chdir("new")
    assert cli.json("eval")["abs_rel"] == expected_abs_rel
    record = json.loads(Path("runs/photos/run.json").read_text())
    Path("runs/photos/run.json").write_text(json.dumps(record | {"finished": False}))
    assert "runs/photos on 30 frames (cpu), resuming at step 1" in cli(TRAIN, "--init first").stderr


def test_fixed_camera_frames_are_distinct_but_their_copies_are_not():
    frames = [draw_object(generate_texture(0), 2 + 3 * index) for index in range(40)]
    signatures = [compute_signature(convert_to_channels_first(frame)) for frame in frames]
    assert np.linalg.norm(signatures[29] - signatures[30]) < DUPLICATE_DISTANCE
    for index, frame in enumerate(frames):
        save_frame(f"fixed/{'train' if index < 30 else 'val' if index < 35 else 'test'}", f"{index}.png", frame)
    cache = extract_cache("folder", "fixed")
    assert len(TrainingSelection([cache], SeenImages.concatenate([])).list_rows(cache)) == 35
    run = train_run(cache)
    assert select_unseen_frames(run, cache, cache.list_frames("test")) == (cache.list_frames("test"), [])

    save_frame("fixed/test", "copy.jpg", frames[12].resize((96, 72)))
    cache = extract_cache("folder", "fixed")
    assert {row.id for row in select_unseen_frames(run, cache, cache.list_frames("test"))[0]} == {
        f"test/images/{index}" for index in range(35, 40)
    }
    with pytest.raises(DataError, match="is the same image as test/images/copy"):
        TrainingSelection([cache], SeenImages.concatenate([]))


@pytest.mark.parametrize("seed", range(4))
def test_sharp_object_on_a_smooth_background_differs_only_when_it_moves(seed):
    background = Image.fromarray(np.random.default_rng(seed).integers(60, 200, (3, 4, 3), np.uint8)).resize((128, 96))
    image = draw_object(background, 50)
    nearest_copy = image.resize((85, 64), Image.Resampling.NEAREST)
    variants = (
        compress_jpeg(image, 30),
        compress_jpeg(image.resize((64, 48)), 60),
        nearest_copy,
        draw_object(background, 52),
    )
    differences = [
        measure_local_difference(
            convert_to_channels_first(image), convert_to_channels_first(variant), variant.size[::-1]
        )
        for variant in variants
    ]
    assert np.less_equal(differences, MAX_LOCAL_DIFFERENCE).tolist() == [True, True, True, False]


def test_local_difference_separates_real_copies_from_a_moving_object(samples):
    for path in sorted(samples.glob("kitchen/*.color.jpg"))[::10] + sorted(samples.glob("nyu/**/*.jpg"))[::200]:
        image = Image.open(path).convert("RGB").resize((320, 240))
        for copy in compress_jpeg(image, 30), compress_jpeg(image.resize((160, 120)), 60):
            pair = map(convert_to_channels_first, (image, copy))
            assert measure_local_difference(*pair, copy.size[::-1]) <= MAX_LOCAL_DIFFERENCE, path
        pair = (convert_to_channels_first(compress_jpeg(draw_object(image, x, 8), 90)) for x in (100, 106))
        assert measure_local_difference(*pair, (240, 320)) > MAX_LOCAL_DIFFERENCE, path


@pytest.mark.parametrize("evidence", ["file_hashes", "signatures"])
def test_copies_of_images_from_a_distorting_lens_are_seen(evidence):
    for index in range(4):
        save_frame("lens", f"{index}.png", Image.fromarray(generate_texture(index)), "rgb")
    camera = Calibration(intrinsics=(100, 100, 63.5, 47.5), size=(96, 128), distortion=(-0.2, 0.05, 0, 0))
    run = train_run(extract_cache("recording", "lens", camera=camera))
    for index in 0, 1, 9:
        save_frame("copies/test", f"{index}.png", Image.fromarray(generate_texture(index)))
    cache = extract_cache("folder", "copies")
    shutil.rmtree("store/lens.zarr")
    if evidence == "signatures":
        Path("store/copies.zarr/image/value/sources.json").unlink()
    else:
        tensors, metadata = run.load_tensors(FRAME_HASHES_FILE)
        run.save_tensors(
            FRAME_HASHES_FILE, {name: values * ("digests" in name) for name, values in tensors.items()}, metadata
        )
    assert [row.id for row in select_unseen_frames(run, cache, cache.list_frames("test"))[0]] == ["test/images/9"]


def test_frames_between_training_frames_are_not_scored_after_a_recording_changes():
    def resize_recording(indices, max_frames):
        shutil.rmtree("walk", ignore_errors=True)
        for index in indices:
            save_frame("walk", f"{index}.png", Image.fromarray(generate_texture(index, (32, 32))), "rgb")
        return extract_cache("recording", "walk", (32, 32), max_frames=max_frames, drop_missing=True)

    run = train_run(cache := resize_recording(range(50), 25))
    assert select_unseen_frames(run, cache, cache.list_frames("test")) == (cache.list_frames("test"), [])
    cache = resize_recording(range(100), 100)
    assert select_unseen_frames(run, cache, cache.list_frames("test")) == (cache.list_frames("test"), [])
    # The run trained on frames 6 to 35. Validation is now frames 0 to 7 and 76 to 82.
    unseen_rows, _ = select_unseen_frames(run, cache, cache.list_frames("val"))
    assert {row.id for row in unseen_rows} == {f"rgb/{index}" for index in (*range(5), *range(76, 83))}
    cache = resize_recording(range(30), 30)
    with pytest.raises(RunError, match="neighbors"):
        select_unseen_frames(run, cache, cache.list_frames("test"))
