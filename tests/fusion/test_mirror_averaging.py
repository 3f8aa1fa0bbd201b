from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import thirdeye
from thirdeye.fusion.evaluation.predictors import RunPredictor
from thirdeye.fusion.evaluation.saved_predictions import PredictionWriter
from thirdeye.fusion.runs.run import Run
from thirdeye.pipeline.cache import Cache


def test_saved_mirror_average_matches_live_predictions(template, trained_run):
    result = thirdeye.evaluate(trained_run, mirror=True, save_predictions=True, out="out")
    assert result.mirror and "mirror image" in result.notes[-1]
    assert result.notes[-1] in Path("out/report.html").read_text()
    image, model = np.asarray(Image.open(template / "photos/test/images/35.png")), thirdeye.load(trained_run)
    depth, mirrored_depth = model(image), model(image[:, ::-1].copy())[:, ::-1]
    saved = np.load(result.predictions / "test/images/35.npy")
    assert saved.dtype == np.float32
    assert np.abs(saved - (depth + mirrored_depth) / 2).mean() < 0.1 * np.abs(saved - depth).mean()
    rescored = thirdeye.evaluate(predictions=result.predictions, cache=template / "photos.zarr")
    assert rescored.scores[0].means == pytest.approx(result.scores[0].means)


def test_mirror_image_has_mirrored_principal_point(template, trained_run):
    def record_principal_point(batch):
        principal_points.append(batch["intrinsics"][0, 2:].tolist())
        return batch

    cache, principal_points = Cache.open(template / "photos.zarr"), []
    rows = [cache.list_frames("test")[0]._replace(intrinsics=(40, 40, 10, 12))]
    predictor = RunPredictor.from_run(Run(trained_run), cache, cache.list_frames("test"))
    list(replace(predictor, mirror=True, perturb=record_principal_point)(rows))
    assert principal_points == [[10, 12], [37, 12]]


def test_foreign_prediction_is_not_replaced(trained_run):
    (path := Path("out/predictions/test/images/36.npy")).parent.mkdir(parents=True)
    path.write_text("user content")
    with pytest.raises(thirdeye.OutputError, match=r"36\.npy"):
        thirdeye.evaluate(trained_run, save_predictions=True, out="out")
    assert list(Path("out").rglob("*.*")) == [path] and path.read_text() == "user content"


@pytest.mark.parametrize("frame_id", ["../outside", "/outside", r"a\..\..\outside"])
def test_frame_id_cannot_leave_the_output_directory(template, frame_id):
    row = Cache.open(template / "photos.zarr").list_frames()[0]._replace(id=frame_id)
    with pytest.raises(thirdeye.CacheError, match="outside"):
        PredictionWriter(Path("out"), [row])
