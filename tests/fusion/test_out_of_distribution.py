"""Uncertainty grows with an image's feature distance from the training frames."""

import numpy as np
import pytest
import torch
from PIL import Image

import thirdeye
from thirdeye.fusion.runs import out_of_distribution


def test_added_error_is_linear_in_cosine_distance():
    estimator = out_of_distribution.OutOfDistributionEstimator(torch.eye(3)[:2], median_distance=torch.tensor(0.1))
    mean_features = torch.tensor([[5.0, 0, 0], [0, 3, 4], [0, 0, 1]])  # cosines of 1, 0.6 and 0
    added_error = estimator.estimate_error(mean_features[:, :, None, None].expand(-1, -1, 2, 3))
    assert (added_error / out_of_distribution.ERROR_PER_DISTANCE).tolist() == pytest.approx([0, 0.3, 0.9])


def test_uncertainty_grows_only_for_an_out_of_distribution_image(cli, cache):
    cli("extract --dataset folder --root photos --specialist context=probes:Colours")
    run = thirdeye.train(cache, steps=20).run
    train_image = np.asarray(Image.open("photos/train/images/00.png"))
    red_image = train_image * np.uint8([1, 0, 0])

    def predict_relative_errors():
        return [
            np.mean(prediction.uncertainty / prediction.depth)
            for prediction in thirdeye.load(run).predict_all([train_image, red_image])
        ]

    total_errors = predict_relative_errors()
    (thirdeye.load(run).run.directory / out_of_distribution.FEATURES_FILE).unlink()
    added_error = np.subtract(total_errors, predict_relative_errors())
    assert added_error[0] == pytest.approx(0, abs=1e-3)
    assert added_error[1] == pytest.approx(
        out_of_distribution.ERROR_PER_DISTANCE * (1 - 3**-0.5), rel=0.05
    )  # the cosine distance from gray to red
