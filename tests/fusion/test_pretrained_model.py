"""The pretrained model with the real DINOv2 backbone, against exact rendered depth."""

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from PIL import Image

import thirdeye
from thirdeye.pipeline import rendering
from thirdeye.specialists.dinov2.backbone import BACKBONES


@pytest.fixture(scope="module")
def model():
    backbone = BACKBONES["dinov2-b"]
    if not isinstance(try_to_load_from_cache(backbone.repo, "model.safetensors", revision=backbone.revision), str):
        pytest.skip("DINOv2-B is not in the hub cache. Run `thirdeye predict` once to download it")
    return thirdeye.load()


@pytest.mark.parametrize(("kind", "size", "max_abs_rel"), [("room", (480, 640), 0.1), ("street", (192, 640), 0.12)])
def test_predicts_metric_depth_for_unseen_scene(model, kind, size, max_abs_rel):
    scene = rendering.build_scene(kind, 5001)
    view = rendering.render(scene, scene.camera(0.5), size)
    error = np.abs(model(view.rgb, view.intrinsics.fx) / view.depth - 1)[view.depth < 80]
    assert error.mean() < max_abs_rel


def test_shipped_is_accepted_as_run_name(cli, model):
    cli("extract --dataset scenes --scenes 9 --kinds room --size 48x64 --limit 6")
    assert "--size 288x384" in cli.fails("eval --run shipped --cache store/scenes.zarr")
    result = cli.json("eval --run shipped --cache store/scenes.zarr --align median")
    assert result["report"].startswith("runs") and "--size 288x384" in result["notes"][0]
    assert thirdeye.load("shipped").record == model.record


@pytest.fixture(scope="module")
def prediction_and_sky(model):
    """Return the prediction for a rendered street, and its ground-truth sky mask."""
    scene = rendering.build_scene("street", 5001)
    view = rendering.render(scene, scene.camera(0.5), (192, 640))
    return model.predict(view.rgb, view.intrinsics.fx), view.depth >= rendering.SKY_DEPTH


def test_sky_mask_matches_ground_truth(prediction_and_sky):
    prediction, sky_mask = prediction_and_sky
    assert (prediction.sky & sky_mask).sum() > 0.8 * (prediction.sky | sky_mask).sum()


def test_sky_does_not_reduce_png16_precision(prediction_and_sky):
    prediction, _ = prediction_and_sky
    prediction.save("a.depth.png")
    decoded_depth, near_mask = np.asarray(Image.open("a.depth.png")) / 256, prediction.depth < 100
    np.testing.assert_allclose(decoded_depth[near_mask], prediction.depth[near_mask], atol=0.002)


def test_gray_range_excludes_sky(prediction_and_sky):
    prediction, sky_mask = prediction_and_sky
    prediction.save("a.gray.png")
    assert float(Image.open("a.gray.png").text["black_metres"]) < np.median(prediction.depth[sky_mask])
