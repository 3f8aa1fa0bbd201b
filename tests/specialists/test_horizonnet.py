import math

import pytest
import torch

from thirdeye.common.errors import ConfigurationError, PluginError
from thirdeye.specialists.core.base import Images
from thirdeye.specialists.core.variance import VarianceHead
from thirdeye.specialists.published.horizonnet import HorizonNet

LONGITUDES = ((torch.arange(1024) + 0.5) / 1024 - 0.5) * 2 * math.pi


@pytest.fixture
def load_horizonnet(tmp_path, load_on_cpu):
    def save_and_load(state_dict, backbone="resnet18", use_rnn=True):
        path = tmp_path / "resnet50_rnn__zind.pth"
        kwargs = {"backbone": backbone, "use_rnn": use_rnn}
        torch.save({"args": {"id": "test"}, "kwargs": kwargs, "state_dict": state_dict}, path)
        return load_on_cpu(HorizonNet(path))

    return save_and_load


def make_stub_specialist(get_boundaries):
    """Return a HorizonNet that predicts `get_boundaries(panoramas)`: ceiling and floor in radians below the horizon."""

    def run_stub_network(panoramas):
        ceiling, floor = (torch.as_tensor(angle).expand(len(panoramas), 1024) for angle in get_boundaries(panoramas))
        return torch.stack([torch.zeros_like(floor), ceiling, floor], 1), torch.zeros(len(panoramas), 256, 1024)

    specialist = HorizonNet(None)
    specialist.network = run_stub_network
    return specialist


def test_resnet50_has_published_parameter_count(get_horizonnet_shapes, load_horizonnet):
    state_dict = {key: torch.zeros(()).expand(shape) for key, shape in get_horizonnet_shapes("resnet50", True).items()}
    network = load_horizonnet(state_dict, "resnet50").network
    assert len(state_dict) == 448
    assert sum(parameter.numel() for parameter in network.parameters()) == HorizonNet.parameters == 81_570_348


def test_each_step_decodes_to_four_columns(get_horizonnet_shapes, load_horizonnet, make_state_dict):
    state_dict = make_state_dict(get_horizonnet_shapes("resnet18", True))
    state_dict["linear.weight"].zero_()
    state_dict["linear.bias"] = torch.tensor([0, 0, 0, 20, -0.1, -0.2, -0.3, -0.4, 0.5, 0.6, 0.7, 0.8])
    room = load_horizonnet(state_dict).on_panorama(torch.zeros(1, 3, 32, 64))
    torch.testing.assert_close(room.corner[0], torch.tensor([0.5, 0.5, 0.5, 1]).repeat(256))
    torch.testing.assert_close(room.ceiling[0], torch.tensor([0.1, 0.2, 0.3, 0.4]).repeat(256))
    torch.testing.assert_close(room.floor[0], torch.tensor([-0.5, -0.6, -0.7, -0.8]).repeat(256))


def test_rejects_wrong_panorama_aspect_ratio():
    with pytest.raises(ConfigurationError, match=r"\(1, 3, 48, 64\)"):
        HorizonNet(None).on_panorama(torch.zeros(1, 3, 48, 64))


def test_output_is_yaw_equivariant_across_seam(get_horizonnet_shapes, load_horizonnet, make_state_dict):
    panorama = torch.zeros(1, 3, 512, 1024)
    panorama[..., 8:64] = 1  # away from the border, because the max-pool's padding is not circular
    specialist = load_horizonnet(make_state_dict(get_horizonnet_shapes("resnet18", False)), use_rnn=False)
    floor, rotated_floor = specialist.on_panorama(torch.cat([panorama, panorama.roll(256, 3)])).floor
    torch.testing.assert_close(rotated_floor, floor.roll(256), atol=1e-3 * floor.std(), rtol=1e-3)
    assert (floor[-4:] - floor[600:604]).abs().max() > 0.01 * floor.std()


def test_fitted_file_restores_architecture(
    get_horizonnet_shapes, load_horizonnet, make_state_dict, make_noise_images, load_on_cpu, tmp_path
):
    specialist = load_horizonnet(make_state_dict(get_horizonnet_shapes("resnet18", True)))
    images = make_noise_images(1)
    value, penultimate = specialist.predict(images)
    head = VarianceHead(penultimate.shape[1]).eval()
    specialist.save_fitted(head, ["rooms"], tmp_path / "fitted.safetensors")
    fitted = load_on_cpu(HorizonNet(tmp_path / "fitted.safetensors"))
    torch.testing.assert_close(tuple(fitted(images)), (value, head(penultimate)))


def test_frontal_wall_has_horizontal_boundaries():
    # The wall is 4 m ahead, the floor 1.5 m below and the ceiling 1 m above. The boundaries are at pixel rows
    # 79.5 + 48 and 79.5 - 32, which are the upper edges of cell rows 32 and 12.
    inverse_distance = LONGITUDES.cos().abs() / 4
    specialist = make_stub_specialist(lambda _: ((-1 * inverse_distance).atan(), (1.5 * inverse_distance).atan()))
    images = Images(torch.zeros(1, 3, 160, 200), torch.tensor([[128, 128, 101.5, 79.5]]))
    ground, ceiling, elevation_angle = specialist(images).value[0]
    row_indices = torch.arange(40)[:, None].expand(40, 50)
    assert torch.equal(ground > 0.5, row_indices >= 32)
    assert torch.equal(ceiling > 0.5, row_indices < 12)
    assert elevation_angle[0, 25] == pytest.approx(math.atan(78 / 128), abs=1e-5)


def test_boundaries_map_back_to_source_columns():
    # The stub's floor boundary is higher in bright columns.
    specialist = make_stub_specialist(lambda panoramas: (-1.0, 1 - 0.9 * panoramas[:, 0, 256]))
    rgb = torch.zeros(1, 3, 64, 64)
    rgb[..., 48:] = 1
    ground = specialist(Images(rgb, torch.tensor([[64, 64, 20, 31.5]]))).value[0, 0]
    assert (ground[-1] > 0.5).tolist() == [False] * 12 + [True] * 4


@pytest.mark.parametrize("size", [(16, 16), (19, 26)])
def test_crossed_boundaries_give_valid_probabilities(check_cue_output, size):
    specialist = make_stub_specialist(lambda panoramas: (panoramas[:, 0, 256], -panoramas[:, 1, 256]))
    assert check_cue_output(specialist, size).value[:, :2].sum(1).max() <= 1 + 1e-6


def test_rejects_unknown_backbone(load_horizonnet):
    with pytest.raises(PluginError, match=r"zind.pth.*resnet18.*'densenet121'"):
        load_horizonnet({}, "densenet121")


def test_rejects_checkpoint_without_kwargs(load_on_cpu, tmp_path):
    torch.save({"linear.bias": torch.zeros(12)}, tmp_path / "state_dict.pth")
    with pytest.raises(PluginError, match=r"state_dict.pth.*'kwargs'"):
        load_on_cpu(HorizonNet(tmp_path / "state_dict.pth"))
