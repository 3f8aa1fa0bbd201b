"""`predict` and `thirdeye.load`, on a run with the classical specialists."""

import io
import json
import math
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from PIL.ExifTags import IFD, Base

import thirdeye
from thirdeye.common.geometry.images import crop_and_resize
from thirdeye.fusion.model.postprocessing import postprocess_log_depth
from thirdeye.fusion.model.refinement import Refinement
from thirdeye.fusion.prediction.photo import open_photo
from thirdeye.fusion.prediction.settings import select_units_per_metre
from thirdeye.fusion.runs.input_geometry import TrainingCamera, select_input_geometry
from thirdeye.fusion.runs.recipe import Recipe
from thirdeye.fusion.runs.run import BEST_WEIGHTS_FILE, PRETRAINED_DIRECTORIES, Run
from thirdeye.pipeline.extraction.cue_versions import build_cue_version

PHOTO_PATH = "photos/test/images/35.png"


@pytest.fixture
def rgb(photos):
    return np.asarray(Image.open(PHOTO_PATH))


def test_live_specialists_match_cache(cli, trained_run, photos):
    cli("predict photos --out out --format npy --run", trained_run)
    cached = cli.json("eval --out a --run", trained_run)
    live = cli.json("eval --predictions out --cache", cached["cache"])
    assert live["abs_rel"] == pytest.approx(cached["abs_rel"], abs=1e-3)
    run, batch = Run(trained_run), thirdeye.CueDataset(cached["cache"], "test")[0]
    log_depth = run.load_network(torch.device("cpu"))({key: value[None] for key, value in batch.items()}).log_depth
    np.testing.assert_allclose(np.load("out/test/images/35.npy"), log_depth.detach().exp()[0, 0], rtol=0.02)


def test_all_formats_encode_same_depth(cli, trained_run, rgb):
    Image.fromarray(rgb).resize((300, 200)).save("a.png")
    command = (
        "predict a.png --out . --focal 280 --format npy,png16,color,ply,disparity,uncertainty,cues --all-points --run"
    )
    (metadata,) = cli.json(command, trained_run)["inputs"]
    assert (metadata["focal"], metadata["focal_source"]) == (280, "given")
    assert metadata == json.loads(Path("a.depth.json").read_text())
    depth, png = np.load("a.npy"), Image.open("a.depth.png")
    assert (depth.shape, depth.dtype, png.text["units_per_metre"]) == ((200, 300), np.float32, "1000")
    np.testing.assert_allclose(np.asarray(png) / 1000, depth, atol=0.00051)
    np.testing.assert_allclose(np.load("a.disparity.npy") * depth, 1, rtol=1e-6)
    assert (np.load("a.uncertainty.npy") > 0).all() and Image.open("a.color.png").size == (300, 200)
    header, _, body = Path("a.ply").read_bytes().partition(b"end_header\n")
    vertices = np.frombuffer(body, "<f4, <f4, <f4, 3u1").reshape(200, 300)
    assert b"element vertex 60000" in header and np.array_equal(vertices["f3"], Image.open("a.png"))
    corner_depth = depth[0, 299]
    assert list(vertices[0, 299])[:3] == pytest.approx(
        [149.5 / 280 * corner_depth, -99.5 / 280 * corner_depth, corner_depth]
    )


@pytest.mark.slow
def test_uncertainty_is_calibrated_and_localized(cli, photos):
    """A random half of each image is blue, and has noisy depth."""
    rng, noise_masks = np.random.default_rng(0), {}
    for path in sorted(photos.glob("*/images/*")):
        depth_path = str(path).replace("images", "depth")
        rgb, depth = np.array(Image.open(path)), np.array(Image.open(depth_path))
        noise_masks[path] = noise_mask = np.broadcast_to((np.arange(48) < 24) == rng.integers(2), depth.shape)
        rgb[..., 2] = 255 * noise_mask
        Image.fromarray(rgb).save(path)
        noisy_depth = depth * np.exp(noise_mask * rng.normal(0, 0.4, depth.shape))
        Image.fromarray(noisy_depth.astype(np.uint16)).save(depth_path)
    cli("extract --dataset folder --root photos --preset none --depth-scale 1000")
    model, mean_errors = thirdeye.load(thirdeye.train("store/photos.zarr", steps=120).run), []
    for path in photos.glob("test/images/*"):
        prediction, noise_mask = model.predict(path), noise_masks[path]
        ground_truth = np.array(Image.open(str(path).replace("images", "depth"))) / 1000
        errors = np.stack([prediction.uncertainty / prediction.depth, np.abs(np.log(prediction.depth / ground_truth))])
        mean_errors.append([errors[:, noise_mask].mean(1), errors[:, ~noise_mask].mean(1)])
    predicted_error, actual_error = np.mean(mean_errors, 0).T  # each for the noisy and the clean half
    assert predicted_error[0] > 1.25 * predicted_error[1]
    assert predicted_error.mean() == pytest.approx(actual_error.mean(), rel=0.2)


@pytest.mark.parametrize(
    ("max_depth", "expected_unit"), [(0.5, 1000), (65.5, 1000), (80, 256), (300, 100), (70_000, 0.1)]
)
def test_png16_unit_does_not_overflow(max_depth, expected_unit):
    assert select_units_per_metre(max_depth) == pytest.approx(expected_unit)


def test_paths_images_arrays_tensors_and_batches_agree(trained_run, rgb):
    model = thirdeye.load(trained_run)
    depth, tensor = model(PHOTO_PATH), torch.tensor(rgb).permute(2, 0, 1)
    images = [
        Path(PHOTO_PATH),
        Image.open(PHOTO_PATH).convert("RGBA"),
        rgb,
        rgb / 255,
        rgb.astype(np.uint16) * 257,
        tensor / 255,
    ]
    assert all(np.array_equal(model(image), depth) for image in images) and model(tensor[None]).shape == (1, 32, 48)
    for batch in images, np.stack([rgb] * 6):  # batching changes the order of summation
        np.testing.assert_allclose(model(batch), [depth] * 6, rtol=1e-5)


def test_rejects_invalid_arrays(trained_run, rgb):
    model = thirdeye.load(trained_run)
    for invalid_image in rgb * 1.0, rgb.transpose(2, 0, 1), np.full((4, 4), np.nan), None:
        with pytest.raises(thirdeye.DataError, match=re.escape(f"shape {np.shape(invalid_image)}")):
            model(invalid_image)


def test_depth_has_size_of_degenerate_image(trained_run):
    model = thirdeye.load(trained_run)
    assert [model(np.zeros(size, np.uint8)).shape for size in [(1, 1), (3, 900)]] == [(1, 1), (3, 900)]


def encode_with_exif(rgb, orientation=1, **tags):
    exif = Image.Exif()
    exif[Base.Orientation] = orientation
    exif.get_ifd(IFD.Exif).update({Base[name]: value for name, value in tags.items()})
    Image.fromarray(rgb).save(content := io.BytesIO(), "webp", lossless=True, exif=exif)
    return Image.open(content)


def test_depth_scales_with_focal_length_from_any_source(trained_run, rgb):
    model = thirdeye.load(trained_run)
    default, phone = model.predict(rgb), model.predict(encode_with_exif(np.rot90(rgb), 6, FocalLengthIn35mmFilm=60))
    # A 32x48 image has the aspect ratio of 35 mm film, which is 36 mm wide.
    assert (default.intrinsics[0], default.focal_source) == (40, "training camera")
    assert (phone.intrinsics[0], phone.focal_source) == (pytest.approx(80), "EXIF")
    np.testing.assert_allclose(phone.depth, 2 * default.depth, rtol=1e-4)
    np.testing.assert_allclose(
        model(encode_with_exif(rgb, FocalLengthIn35mmFilm=60), focal=20), default.depth / 2, rtol=1e-4
    )


def test_exif_focal_length_needs_sensor_size(rgb):
    # A 10 mm lens and 400 pixels per centimetre, with the image downscaled by a factor of 10.
    tags = {"FocalLength": 10, "FocalPlaneXResolution": 400, "FocalPlaneResolutionUnit": 3, "ExifImageWidth": 480}
    assert open_photo(encode_with_exif(rgb, FocalLengthIn35mmFilm=0, **tags)).exif_focal == pytest.approx(40)
    assert open_photo(encode_with_exif(rgb, FocalLength=4)).exif_focal is None


@pytest.fixture
def kitti_camera():
    return TrainingCamera(
        source_size=(375, 1242),
        box=(23, 13, 352, 1216),
        size=(352, 1216),
        intrinsics=(721.5, 721.5, 596.6, 149.9),
        focals=(707, 722),
        calibrated=True,
    )


def test_uncropped_frame_gets_training_intrinsics(kitti_camera):
    geometry = select_input_geometry([kitti_camera], (375, 1242), None)
    assert geometry.calibration.intrinsics == pytest.approx((721.5, 721.5, 609.6, 172.9))


@pytest.mark.parametrize("size", [(375, 1242), (370, 1224), (376, 1241)])
def test_similar_aspect_ratio_gets_training_size(kitti_camera, size):
    assert select_input_geometry([kitti_camera], size, 707).size == (352, 1216)


@pytest.mark.parametrize("seed", range(20))
def test_focal_length_is_clamped_and_depth_rescaled(kitti_camera, seed):
    rng = np.random.default_rng(seed)
    size, focal = tuple(rng.integers(300, 3000, 2).tolist()), rng.uniform(100, 5000)
    geometry = select_input_geometry([kitti_camera], size, focal)
    network_focal = math.sqrt(geometry.network_intrinsics[0] * geometry.network_intrinsics[1])
    assert 706.9 < network_focal < 722.1 and math.prod(geometry.size) == pytest.approx(352 * 1216, rel=0.2)
    assert network_focal * geometry.depth_factor == pytest.approx(
        focal * math.sqrt(math.prod(geometry.size) / math.prod(size))
    )


def test_stale_exif_is_ignored():
    def read_focal(size, exif_size, **tags):
        tags |= {"ExifImageHeight": exif_size[0], "ExifImageWidth": exif_size[1]}
        return open_photo(encode_with_exif(np.zeros(size, np.uint8), **tags)).exif_focal

    sensor = {"FocalLength": 24, "FocalPlaneXResolution": 6000 / 36, "FocalPlaneResolutionUnit": 4}
    assert read_focal((200, 300), (4000, 6000), **sensor) == pytest.approx(200)
    assert read_focal((200, 300), (200, 300), **sensor) is read_focal((1200, 1800), (1200, 1800), **sensor) is None
    assert read_focal((200, 200), (200, 300), FocalLengthIn35mmFilm=36) == pytest.approx(300)
    assert read_focal((100, 100), (200, 300), FocalLengthIn35mmFilm=36) is None


def test_focal_length_in_millimetres_is_rejected(cli, trained_run):
    Image.new("RGB", (640, 480)).save("a.jpg")
    assert "174°" in cli.fails("predict a.jpg --focal 18 --out o --run", trained_run)


def test_focal_does_not_rescale_uncalibrated_run(cli, rgb):
    extract = "extract --dataset folder --root photos --preset none --depth-scale 1000"
    cli(extract), cli("train --steps 2 --cache store/photos.zarr")
    model, original_abs_rel = thirdeye.load("runs/photos"), cli.json("eval")["abs_rel"]
    assert np.array_equal(model(rgb, focal=24), model(rgb)) and model.predict(rgb, 24).intrinsics[0] == 24
    cli(extract, "--focal 24")
    assert cli.json("eval")["abs_rel"] == original_abs_rel


def test_color_of_transparent_pixels_is_ignored(cli, trained_run, rgb):
    alpha = np.where(np.arange(48) < 20, 255, 0).astype(np.uint8)[None, :, None].repeat(32, 0)
    Image.fromarray(np.dstack([rgb, alpha])).save("a.png")
    Image.fromarray(np.dstack([rgb * (alpha > 0), alpha])).save("b.png")
    cli("predict a.png b.png --out o --format npy,ply --all-points --run", trained_run)
    assert np.array_equal(np.load("o/a.npy"), np.load("o/b.npy")) and b"vertex 640\n" in Path("o/a.ply").read_bytes()


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_bit_depth_is_normalized(rgb, bits, name):
    for pixels in rgb, rgb[..., :1]:
        levels = np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16)
        cv2.imwrite(name, levels[..., ::-1])
        assert (open_photo(name).rgb == pixels).all() and (open_photo(levels).rgb == pixels).all()


@pytest.mark.parametrize("allocate_oversized", [lambda: np.empty(2**60, np.uint8), lambda: torch.empty(2**58)])
def test_memory_error_fails_one_photo_only(cli, trained_run, rgb, monkeypatch, allocate_oversized):
    Image.fromarray(rgb[:8]).save("large.png")
    monkeypatch.setattr(
        "thirdeye.fusion.prediction.preprocessing.crop_and_resize",
        lambda rgb, *arguments: crop_and_resize(rgb, *arguments) if len(rgb) > 8 else allocate_oversized(),
    )
    assert "not enough memory for large.png" in cli.fails("predict large.png", PHOTO_PATH, "--out o --run", trained_run)
    assert Path("o/35.npy").exists()


def test_directory_with_mixed_and_corrupt_files(cli, trained_run, rgb, monkeypatch):
    Path("in/été").mkdir(parents=True), Path("other").mkdir()
    for name in (
        "in/a.png",
        "in/a.JPG",
        "in/été/IMG.HEIC",
        "in/.hidden.png",
        "in/b.png",
        "in/b.disparity.png",
        "other/b.png",
    ):
        Image.fromarray(rgb).save(name)
    Image.fromarray(rgb).convert("CMYK").save("in/print.tif"), Image.new("1", (3000, 3000)).save("in/huge.png")
    Path("in/notes.txt").write_text("x"), Path("in/truncated.jpg").write_bytes(Path("in/a.JPG").read_bytes()[:700])
    monkeypatch.setattr("thirdeye.pipeline.media.images.MAX_PIXELS", 5_000_000)
    for _ in range(2):  # the first call's outputs are not inputs of the second
        message = cli.fails("predict in absent.png --out in/out --run", trained_run)
        assert all(
            text in message for text in ("in/truncated.jpg", "huge.png has more than 5 mega", "absent.png", "3 of 9")
        )
    cli("predict other/b.png --out in/out --run", trained_run)
    output_names = {str(path.relative_to("in/out")) for path in Path("in/out").rglob("*.npy")}
    assert len(output_names) == 7 and {"a.png.npy", "a.JPG.npy", "été/IMG.npy", "print.npy"} < output_names


def test_rejects_unknown_format(cli):
    assert "'exr'" in cli.fails("predict a.png --out out --format exr")


def test_rejects_nan_focal_length(cli, trained_run):
    assert "nan" in cli.fails("predict a.png --out out --focal nan --run", trained_run)


def test_rejects_directory_without_media(cli, trained_run):
    assert "no photo, video or bag" in cli.fails("predict --out out", trained_run)


def test_run_directory_is_self_contained_and_verifies_weights(cli, cache, rgb):
    Path("gain.txt").write_text("0.5")
    cli("extract --dataset folder --root photos --specialist edges=probes:Watched --weights edges=gain.txt")
    cli("train --steps 2 --run original --cache", cache)
    expected = thirdeye.load("original")(rgb)
    Path("original").rename("moved"), Path("gain.txt").unlink(), shutil.rmtree("store")
    assert np.array_equal(thirdeye.load("moved")(rgb), expected)
    (bundled_weights := Path("moved/specialists/edges/weights/gain.txt")).write_text("0.6")
    assert "other weights" in cli.fails("predict photos --out out --run moved")
    bundled_weights.unlink()
    assert "gain.txt to moved/specialists/edges/weights" in cli.fails("predict photos --out out --run moved")


@pytest.mark.parametrize("name", PRETRAINED_DIRECTORIES)
def test_pretrained_models_match_packaged_heads(name):
    record = (run := Run.from_name(name)).read_record()
    assert record.finished and sum(path.stat().st_size for path in run.directory.iterdir()) < 15e6
    assert record.recipe.model == Recipe().model and run.load_network(torch.device("cpu"))
    assert all(build_cue_version(cue, version.specialist, None) == version for cue, version in record.cues.items())


def test_packaged_weights_are_under_30_megabytes():
    directories = [*PRETRAINED_DIRECTORIES.values(), Path(thirdeye.__file__).parent / "specialists"]
    assert sum(path.stat().st_size for directory in directories for path in directory.rglob("*.safetensors")) < 30e6


def test_second_pass_keeps_metric_scale(cli, trained_run, rgb):
    default, refined = (thirdeye.load(trained_run, size=size).predict(rgb) for size in (None, (96, 144)))
    assert refined.log_depth.shape == (96, 144) and refined.depth.shape == default.depth.shape
    assert np.log(refined.depth / default.depth).mean() == pytest.approx(0, abs=0.02)
    Image.fromarray(rgb).save("photo.png")
    cli("predict photo.png --out out --size 96x144 --run", trained_run)
    np.testing.assert_allclose(np.load("out/photo.npy"), refined.depth, rtol=1e-4)


def test_manual_example_runs(trained_run, rgb, monkeypatch):
    monkeypatch.setitem(PRETRAINED_DIRECTORIES, "shipped", Path(trained_run))
    Image.fromarray(rgb).save("photo.jpg")
    page = Path(__file__).parents[2] / "docs/prediction.md"
    exec(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1], namespace := {})
    assert namespace["depth"].shape == (32, 48)


@pytest.mark.parametrize("option", ["--focal 40", "--intrinsics 40,40,24,16", "--camera matrix.txt"])
def test_camera_without_size_is_rejected_for_several_image_sizes(cli, option):
    Image.new("RGB", (48, 32)).save("small.png"), Image.new("RGB", (96, 64)).save("large.png")
    Path("matrix.txt").write_text("40 0 24\n0 40 16\n0 0 1\n")
    message = cli.fails("predict small.png large.png --out out --run absent", option)
    assert "32x48" in message and "64x96" in message and not Path("out").exists()


def test_python_call_rejects_camera_without_size_for_several_image_sizes(trained_run, rgb):
    images = [rgb, rgb.repeat(2, 0).repeat(2, 1)]
    model = thirdeye.load(trained_run, intrinsics=(40, 40, 24, 16))
    for call in (lambda: model(images), lambda: model(images, focal=40), lambda: list(model.video(images))):
        with pytest.raises(thirdeye.ConfigurationError, match="64x96"):
            call()


def test_camera_with_size_gives_same_depth_at_every_size(trained_run, rgb):
    model = thirdeye.load(trained_run, camera=thirdeye.Calibration(intrinsics=(40, 40, 24, 16), size=(32, 48)))
    small, large = model([rgb, rgb.repeat(2, 0).repeat(2, 1)])
    assert np.median(large) == pytest.approx(np.median(small), rel=0.02)


def test_focal_applies_to_portrait_and_landscape_images(trained_run, rgb):
    assert [depth.shape for depth in thirdeye.load(trained_run)([rgb, np.rot90(rgb)], focal=40)] == [(32, 48), (48, 32)]


@pytest.mark.parametrize(("depth_multiple", "expected_unit"), [(0.27, 1000), (1, 1000), (20, 256)])
def test_png16_unit_follows_fine_tuning_depths(cli, trained_run, photos, depth_multiple, expected_unit):
    """The initial model's bins span 0.1 to 800 m, as the pretrained model's do. The photos' median depth is 3 m."""
    initial_run = Run(shutil.copytree(trained_run, "start"))
    weights, metadata = initial_run.load_tensors(BEST_WEIGHTS_FILE)
    bin_edges = torch.linspace(math.log(0.1), math.log(800), len(weights["bins.prior"]))
    initial_run.save_tensors(BEST_WEIGHTS_FILE, weights | {"bins.prior": bin_edges}, metadata)
    thirdeye.extract(
        "folder", photos, preset="classical", depth_scale=1000 / depth_multiple, depth_range=(0.1, 200), focal=40
    )
    thirdeye.train("store/photos.zarr", "tuned", init="start", recipe="finetune", steps=1)
    (metadata,) = cli.json("predict", PHOTO_PATH, "--out out --format png16 --run tuned")["inputs"]
    assert metadata["png16_units_per_metre"] == expected_unit


def test_refined_depth_is_clamped_to_three_times_far_depth(trained_run):
    network = Run(trained_run).load_network(torch.device("cpu"))
    intrinsics, depth_factors = torch.tensor([[40.0, 40, 24, 16]] * 2), torch.tensor([1.0, 2.0])
    prior = torch.full((2, 1, 32, 48), 3.0)
    prior[..., 10, 10] = 9000
    log_depth = postprocess_log_depth(
        network, torch.ones_like(prior), intrinsics, depth_factors.log(), Refinement("metres"), prior
    )
    far_depth = network.bins.prior[-1].exp()
    torch.testing.assert_close(log_depth.exp().amax((1, 2, 3)), 3 * far_depth * depth_factors)
