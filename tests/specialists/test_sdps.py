import math
import re

import pytest
import torch

from thirdeye.common.errors import ConfigurationError, ThirdEyeError
from thirdeye.specialists.published.sdps import Sdps


@pytest.fixture(scope="module")
def sdps(sdps_directory, load_on_cpu):
    return load_on_cpu(Sdps(sdps_directory))


@pytest.fixture(scope="module")
def masked_stack(sdps, make_noise_images):
    """Return three images, a rectangular mask, and the normals that are estimated from them."""
    rgb = make_noise_images(3).rgb
    mask = torch.zeros(19, 26, dtype=torch.bool)
    mask[3:15, 5:20] = True
    return rgb, mask, sdps.photometric_stereo(rgb, mask).normals


def test_networks_have_published_parameter_counts(sdps, sdps_states):
    assert [len(state_dict) for state_dict in sdps_states.values()] == [34, 19]
    counts = [sum(parameter.numel() for parameter in network.parameters()) for network in sdps.network.children()]
    assert counts == [4_409_692, 2_210_048]
    assert Sdps.parameters == sum(counts)


@pytest.mark.parametrize("size", [(16, 16), (19, 26)])
def test_single_image_gives_unit_normals(sdps, check_cue_output, size):
    lengths = check_cue_output(sdps, size).value.norm(dim=1)
    torch.testing.assert_close(lengths, torch.ones_like(lengths))


def test_decodes_light_bins_into_camera_axes(
    tmp_path, sdps_states, write_sdps_checkpoints, load_on_cpu, make_noise_images
):
    # LCNet selects fixed bins, and NENet copies the light direction (input channels 3 to 5) to its output.
    lcnet, nenet = ({key: torch.zeros_like(tensor) for key, tensor in state.items()} for state in sdps_states.values())
    for head, bin_index in ("dir_x_est", 23), ("dir_y_est", 26), ("int_est", 9):
        lcnet[f"classifier.{head}.1.0.bias"][bin_index] = 1
    for key, weight in nenet.items():
        if key.endswith("weight"):
            center_taps = slice(1, 3) if weight.shape[3] == 4 else 1
            input_offset = 3 if key == "extractor.conv1.0.weight" else 0
            for axis in range(3):
                weight[axis, axis + input_offset, center_taps, center_taps] = 1
    specialist = load_on_cpu(Sdps(write_sdps_checkpoints(tmp_path, {"LCNet": lcnet, "NENet": nenet})))
    azimuth, elevation = math.radians(27.5), math.radians(42.5)
    expected = torch.tensor(
        [math.cos(elevation) * math.sin(azimuth), -math.sin(elevation), -math.cos(elevation) * math.cos(azimuth)]
    )

    images = make_noise_images()
    result = specialist.photometric_stereo(images.rgb, torch.ones(images.size))
    torch.testing.assert_close(result.light_directions, expected.expand(2, 3))
    torch.testing.assert_close(result.light_intensities, torch.full((2,), 1.055))
    torch.testing.assert_close(result.normals[:, 9, 9], expected)
    normals, log_variance = specialist(images)
    torch.testing.assert_close(normals[0, :, 2, 2], expected)
    # The mirrored image gives the same x component, which is negated when the estimate is mirrored back.
    assert log_variance[0, 0, 2, 2].exp() == pytest.approx((2 * expected[0].item()) ** 2 / 2 / 3, abs=1e-3)


def test_normals_are_unit_inside_mask_and_zero_outside(masked_stack):
    _, mask, normals = masked_stack
    torch.testing.assert_close(normals.norm(dim=0), mask.float())


def test_normals_ignore_image_order_and_background(sdps, masked_stack):
    rgb, mask, expected = masked_stack
    shuffled = torch.where(mask, rgb[[2, 0, 1]], 1)
    torch.testing.assert_close(sdps.photometric_stereo(shuffled, 255 * mask.byte()).normals, expected)


def test_normals_depend_on_last_image(sdps, masked_stack):
    rgb, mask, normals = masked_stack
    assert (sdps.photometric_stereo(rgb[:2], mask).normals - normals).abs().max() > 0.01


@pytest.mark.parametrize("rgb", [torch.ones(2, 16, 16, 3), torch.ones(0, 3, 16, 16), torch.ones(2, 3, 16, 16).byte()])
def test_rejects_malformed_stack(sdps, rgb):
    with pytest.raises(ConfigurationError, match=re.escape(f"{rgb.dtype} of shape {tuple(rgb.shape)}")):
        sdps.photometric_stereo(rgb, torch.ones(16, 16))


def test_rejects_directory_with_missing_checkpoint(tmp_path, sdps_states, write_sdps_checkpoints):
    write_sdps_checkpoints(tmp_path, {"LCNet": sdps_states["LCNet"]})
    with pytest.raises(ConfigurationError, match=re.escape(str(tmp_path / "NENet_CVPR2019.pth.tar"))):
        Sdps(tmp_path).identity()


def test_rejects_checkpoint_of_other_network(tmp_path, sdps_states, write_sdps_checkpoints, load_on_cpu):
    write_sdps_checkpoints(tmp_path, {"LCNet": sdps_states["LCNet"], "NENet": sdps_states["LCNet"]})
    with pytest.raises(ThirdEyeError, match=r"NENet_CVPR2019.pth.tar.*extractor.conv1"):
        load_on_cpu(Sdps(tmp_path))
