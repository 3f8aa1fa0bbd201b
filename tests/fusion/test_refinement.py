"""Refinement with a prior, on analytic depth maps."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import thirdeye
from thirdeye.fusion.model.refinement import Refinement
from thirdeye.pipeline.cache import Cache


def make_room_log_depth():
    """Return the log depth of a floor, a wall and a 2-pixel pole, and a 1/4-size copy without the pole."""
    depth = (1 / torch.linspace(-0.2, 0.8, 192).clamp(min=0.2))[:, None].repeat(1, 256)
    blurred = F.avg_pool2d(depth.log()[None, None], 4)
    depth[:100, 120:122] = 2.5
    return depth.log()[None, None], blurred


@pytest.mark.parametrize(
    ("kind", "make_prior"), [("inverse", lambda depth: 7 / depth + 3), ("metres", lambda depth: 1.6 * depth)]
)
def test_refinement_combines_network_scale_with_prior_detail(kind, make_prior):
    ground_truth, network_log_depth = make_room_log_depth()
    error = (Refinement(kind)(network_log_depth, make_prior(ground_truth.exp())) - ground_truth).abs()
    assert error.mean() < 0.01
    assert error.max() < 0.03


def test_gate_replaces_wrong_regions_and_holes():
    ground_truth, network_log_depth = make_room_log_depth()
    prior = ground_truth.exp()
    prior[..., 20:70, 10:70] /= 4
    prior[..., 150:, 200:] = 0
    error = (Refinement("metres")(network_log_depth, prior) - ground_truth).abs()
    assert error.max() < 0.15
    assert error[..., :100, 120:122].max() < 0.03


def test_sky_is_far_and_does_not_shift_other_pixels():
    ground_truth, network_log_depth = make_room_log_depth()
    prior = ground_truth.exp()
    prior[..., :40, :] = 1e4
    refined = Refinement("metres")(network_log_depth, prior)
    assert refined[..., :40, :].exp().min() > 12
    assert (refined - ground_truth)[..., 40:, :].abs().max() < 0.03


@pytest.mark.parametrize("kind", ["inverse", "metres"])
@pytest.mark.parametrize("value", [0.0, 1.0, 1e4])
def test_constant_prior_gives_finite_depth(kind, value):
    assert Refinement(kind)(make_room_log_depth()[1], torch.full((1, 1, 20, 30), value)).isfinite().all()


PRIOR_SPECIALISTS = """
import cv2, numpy as np, thirdeye, torch
from pathlib import Path

class Sensor(thirdeye.Specialist):
    cue = thirdeye.METRIC_PRIOR

    def __call__(self, images):
        files = {cv2.imread(str(path))[..., 0].tobytes(): path for path in Path("photos").glob("*/images/*")}
        paths = [str(files[(255 * rgb[2]).round().byte().numpy().tobytes()]) for rgb in images.rgb]
        depths = [cv2.imread(path.replace("images", "depth"), -1) / 1000 for path in paths]
        return torch.tensor(np.stack(depths))[:, None]

class Disparity(Sensor):
    cue = thirdeye.INVERSE_PRIOR

    def __call__(self, images):
        return 3 / super().__call__(images) + 0.5

class Noise(Sensor):
    def __call__(self, images):
        return 1 + (images.rgb[:, :1] * 1e4).sin().abs() * 4
"""


@pytest.fixture
def prior_specialists(cache):
    Path("priors.py").write_text(PRIOR_SPECIALISTS)


def test_fit_follows_an_exact_prior_and_rejects_noise(cli, cache, prior_specialists):
    def train_and_evaluate(name):
        cli(f"extract --dataset folder --root photos --specialist prior=priors:{name}")
        cli("train --cache", cache, f"--run {name} --steps 10")
        return cli.json(f"eval --run {name}")

    exact_scores, noise_scores = train_and_evaluate("Sensor"), train_and_evaluate("Noise")
    assert exact_scores["prior"]["abs_rel"] < 3e-4  # the cache's quantization error
    assert exact_scores["abs_rel"] < exact_scores["prior"]["abs_rel"] + 1e-5
    assert noise_scores["abs_rel"] < 0.7 * noise_scores["prior"]["abs_rel"]


def test_prediction_time_prior_adds_detail(cli, trained_run, prior_specialists):
    ground_truth = thirdeye.CueDataset("store/photos.zarr", "test")[0]["depth"][0].numpy()
    errors = []
    for option in "", "--prior priors:Disparity":
        cli("predict photos/test/images/35.png --out depth --run", trained_run, option)
        errors.append(np.abs(np.diff(np.log(np.load("depth/35.npy") / ground_truth))).mean())
    assert errors[1] < 0.3 * errors[0]
    frames = list(thirdeye.load(trained_run, prior="priors:Disparity").video(["photos/test/images/35.png"] * 2))
    assert frames[1].depth == pytest.approx(np.load("depth/35.npy"), rel=0.01)


def test_exact_inverse_depth_has_zero_error(cli, cache):
    Path("other/test/images").mkdir(parents=True)
    for row in (opened := Cache.open(cache)).list_frames("test"):
        inverse = 1 / opened.read_ground_truth("depth", row)[0]
        np.save(f"other/{row.id}.npy", 40 * (inverse - inverse[3, 3]))  # includes zero and negative values
    command = "eval --predictions other --cache", cache, "--inverse"
    result = cli.json(*command)
    assert result["alignment"] == "disparity"
    assert result["abs_rel"] < 1e-6
    assert "--align disparity" in cli.fails(*command, "--align median")
    assert "add --inverse" in cli.fails(*command[:2], "--align disparity")
