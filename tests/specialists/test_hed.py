import pytest
import torch

from thirdeye.common.errors import ThirdEyeError
from thirdeye.specialists.published.hed import Hed


@pytest.fixture
def load_hed(tmp_path, load_on_cpu):
    def save_and_load(state_dict):
        torch.save(state_dict, tmp_path / "hed.pth")
        return load_on_cpu(Hed(tmp_path / "hed.pth"))

    return save_and_load


def make_zero_state(state_dict):
    return {key: torch.zeros_like(tensor) for key, tensor in state_dict.items()}


@pytest.mark.parametrize(
    ("release", "tensor_count", "parameter_count"), [("controlnet", 37, 14_716_168), ("niklaus", 38, 14_716_171)]
)
def test_release_loads_and_runs(load_hed, hed_states, check_cue_output, release, tensor_count, parameter_count):
    specialist = load_hed(hed_states[release])
    assert len(hed_states[release]) == tensor_count
    assert sum(parameter.numel() for parameter in specialist.network.parameters()) == parameter_count
    assert Hed.parameters == pytest.approx(parameter_count, abs=3)
    check_cue_output(specialist)
    check_cue_output(specialist, (16, 16))


def test_controlnet_subtracts_rgb_mean_and_averages_logits(load_hed, hed_states, make_noise_images):
    state_dict = make_zero_state(hed_states["controlnet"])
    state_dict["norm"][0, 0] = 100
    for key in "block1.convs.0.weight", "block1.convs.1.weight":
        state_dict[key][0, 0, 1, 1] = 1
    state_dict["block1.projection.weight"][0, 0] = 0.05
    state_dict["block5.projection.bias"][0] = -4
    images = make_noise_images()
    first_logit = 0.05 * (255 * images.rgb[:, :1] - 100).relu()

    half_precision_state = {key: tensor.half() for key, tensor in state_dict.items()}
    edges, log_variance = load_hed(half_precision_state)(images)
    torch.testing.assert_close(edges, ((first_logit - 4) / 5).sigmoid(), atol=1e-3, rtol=0)
    side_variance = ((first_logit.sigmoid() - edges) ** 2 + 3 * (0.5 - edges) ** 2 + (0.018 - edges) ** 2) / 5
    torch.testing.assert_close(log_variance.exp(), side_variance + edges * (1 - edges), atol=1e-3, rtol=0)


@pytest.mark.parametrize("key_prefix", ["module", "net"])
def test_niklaus_subtracts_bgr_mean_and_applies_fusion(load_hed, hed_states, make_noise_images, key_prefix):
    state_dict = make_zero_state(hed_states["niklaus"])
    for key in "moduleVggOne.0.weight", "moduleVggOne.2.weight":
        state_dict[key][0, 0, 1, 1] = 1
    state_dict["moduleScoreOne.weight"][0, 0] = 0.05
    state_dict["moduleScoreFiv.bias"][0] = -4
    state_dict["moduleCombine.0.weight"][0, :, 0, 0] = torch.tensor([0.5, 0, 0, 0, 0.75])
    state_dict["moduleCombine.0.bias"][0] = 1
    images = make_noise_images()

    edges, _ = load_hed({key.replace("module", key_prefix): tensor for key, tensor in state_dict.items()})(images)
    torch.testing.assert_close(edges, (0.025 * (255 * images.rgb[:, 2:] - 104.00698793).relu() - 2).sigmoid())


def test_mismatch_error_names_checkpoint_keys(load_hed, hed_states):
    state_dict = hed_states["niklaus"] | {"extra_key": torch.zeros(1), "moduleScoreOne.bias": torch.zeros(2)}
    del state_dict["moduleVggThr.5.bias"]
    with pytest.raises(ThirdEyeError, match=r"hed.pth.*moduleVggThr.5.bias.*extra_key.*moduleScoreOne.bias"):
        load_hed(state_dict)
