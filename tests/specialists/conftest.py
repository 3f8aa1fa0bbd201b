"""Synthetic checkpoints with the published keys and shapes, specified independently of the networks that load them."""

import math

import huggingface_hub
import pytest
import torch

from thirdeye.specialists.core.base import Images, validate_output


def get_conv_shapes(prefix, in_channels, out_channels, kernel_size=3):
    weight_shape = (out_channels, in_channels, kernel_size, kernel_size)
    return {f"{prefix}.weight": weight_shape, f"{prefix}.bias": (out_channels,)}


@pytest.fixture(scope="session")
def make_state_dict():
    """Return a function from shapes by key to a state dict, scaled so that activations neither vanish nor explode."""
    noise = torch.randn(5_000_000, generator=torch.Generator().manual_seed(0))

    def make_tensor(offset, key, shape):
        if key.endswith("num_batches_tracked"):
            return torch.tensor(1)
        if len(shape) == 1 and key.endswith(("running_var", "weight")):
            return torch.ones(shape)
        scale = math.sqrt(2 / math.prod(shape[1:])) if len(shape) > 1 else 0.01
        return scale * noise[offset : offset + math.prod(shape)].view(shape)

    return lambda shapes: {key: make_tensor(index, key, shape) for index, (key, shape) in enumerate(shapes.items())}


@pytest.fixture(scope="session")
def hed_states(make_state_dict):
    """Return a state dict for each of the releases "controlnet" and "niklaus"."""
    stages = [
        ("block1", "One", {0: (3, 64), 2: (64, 64)}, 64),
        ("block2", "Two", {1: (64, 128), 3: (128, 128)}, 128),
        ("block3", "Thr", {1: (128, 256), 3: (256, 256), 5: (256, 256)}, 256),
        ("block4", "Fou", {1: (256, 512), 3: (512, 512), 5: (512, 512)}, 512),
        ("block5", "Fiv", {1: (512, 512), 3: (512, 512), 5: (512, 512)}, 512),
    ]
    controlnet_shapes, niklaus_shapes = {}, {}
    for block, suffix, convs, out_channels in stages:
        for controlnet_index, (niklaus_index, channels) in enumerate(convs.items()):
            controlnet_shapes |= get_conv_shapes(f"{block}.convs.{controlnet_index}", *channels)
            niklaus_shapes |= get_conv_shapes(f"moduleVgg{suffix}.{niklaus_index}", *channels)
        controlnet_shapes |= get_conv_shapes(f"{block}.projection", out_channels, 1, 1)
        niklaus_shapes |= get_conv_shapes(f"moduleScore{suffix}", out_channels, 1, 1)
    states = {
        "controlnet": make_state_dict(controlnet_shapes | {"norm": (1, 3, 1, 1)}),
        "niklaus": make_state_dict(niklaus_shapes | get_conv_shapes("moduleCombine.0", 5, 1, 1)),
    }
    states["controlnet"]["block1.convs.0.weight"] /= 255  # the input range is [0, 255]
    states["niklaus"]["moduleVggOne.0.weight"] /= 255
    return states


@pytest.fixture(scope="session")
def sdps_states(make_state_dict):
    """Return a state dict for each of "LCNet" and "NENet"."""
    lcnet_shapes, nenet_shapes = {}, {}
    for index, channels in enumerate([(4, 64), (64, 128), *[(128, 128)] * 3, (128, 256), (256, 256)], 1):
        lcnet_shapes |= get_conv_shapes(f"featExtractor.conv{index}.0", *channels)
    for index, in_channels in enumerate([512, 256, 256, 256], 1):
        lcnet_shapes |= get_conv_shapes(f"classifier.conv{index}.0", in_channels, 256)
    for head, class_count in ("dir_x_est", 36), ("dir_y_est", 36), ("int_est", 20):
        lcnet_shapes |= get_conv_shapes(f"classifier.{head}.0.0", 256, 64, 1)
        lcnet_shapes |= get_conv_shapes(f"classifier.{head}.1.0", 64, class_count, 1)
    for index, channels in enumerate([(6, 64), (64, 128), (128, 128), (128, 256), (256, 256)], 1):
        nenet_shapes |= get_conv_shapes(f"extractor.conv{index}.0", *channels)
    for prefix in "extractor.conv7.0", "regressor.deconv1.0", "regressor.deconv2.0":
        nenet_shapes |= get_conv_shapes(prefix, 128, 128)
    nenet_shapes["extractor.conv6.0.weight"] = (256, 128, 4, 4)
    nenet_shapes["regressor.deconv3.0.weight"] = (128, 64, 4, 4)
    nenet_shapes["regressor.est_normal.0.weight"] = (3, 64, 3, 3)
    return {"LCNet": make_state_dict(lcnet_shapes), "NENet": make_state_dict(nenet_shapes)}


@pytest.fixture(scope="session")
def write_sdps_checkpoints():
    def write_checkpoints(directory, states):
        for name, state_dict in states.items():
            checkpoint = {"state_dict": state_dict, "model": name}
            torch.save(checkpoint, directory / f"{name}_CVPR2019.pth.tar", _use_new_zipfile_serialization=False)
        return directory

    return write_checkpoints


@pytest.fixture(scope="session")
def sdps_directory(tmp_path_factory, write_sdps_checkpoints, sdps_states):
    return write_sdps_checkpoints(tmp_path_factory.mktemp("sdps"), sdps_states)


def _get_horizonnet_shapes(backbone, use_rnn):
    shapes = {}

    def add_conv_and_norm(conv_prefix, norm_prefix, in_channels, out_channels, kernel_size):
        padding_suffix = ".1" if kernel_size > 1 else ""
        shapes[f"{conv_prefix}{padding_suffix}.weight"] = (out_channels, in_channels, kernel_size, kernel_size)
        for name in "weight", "bias", "running_mean", "running_var":
            shapes[f"{norm_prefix}.{name}"] = (out_channels,)
        shapes[f"{norm_prefix}.num_batches_tracked"] = ()

    encoder, channels = "feature_extractor.encoder", 64
    add_conv_and_norm(f"{encoder}.conv1", f"{encoder}.bn1", 3, 64, 7)
    for stage, block_count in enumerate({"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}[backbone]):
        width = 64 << stage
        convs = [(width, 1), (width, 3), (4 * width, 1)] if backbone == "resnet50" else [(width, 3), (width, 3)]
        block_channels = convs[-1][0]
        for block in (f"{encoder}.layer{stage + 1}.{index}" for index in range(block_count)):
            if channels != block_channels:
                add_conv_and_norm(f"{block}.downsample.0", f"{block}.downsample.1", channels, block_channels, 1)
            for index, (out_channels, kernel_size) in enumerate(convs, 1):
                add_conv_and_norm(f"{block}.conv{index}", f"{block}.bn{index}", channels, out_channels, kernel_size)
                channels = out_channels
        for index, (in_divisor, out_divisor) in enumerate([(1, 2), (2, 2), (2, 4), (4, 8)]):
            prefix = f"reduce_height_module.ghc_lst.{stage}.layer.{index}.layers"
            add_conv_and_norm(f"{prefix}.0", f"{prefix}.1", channels // in_divisor, channels // out_divisor, 3)
            shapes[f"{prefix}.0.1.bias"] = (channels // out_divisor,)
    feature_dim = {"resnet18": 256, "resnet50": 1024}[backbone]
    if not use_rnn:
        shapes |= {"linear.0.weight": (512, feature_dim), "linear.0.bias": (512,)}
        return shapes | {"linear.3.weight": (12, 512), "linear.3.bias": (12,)}
    for name, input_dim in ("l0", feature_dim), ("l0_reverse", feature_dim), ("l1", 1024), ("l1_reverse", 1024):
        shapes |= {f"bi_rnn.weight_ih_{name}": (2048, input_dim), f"bi_rnn.weight_hh_{name}": (2048, 512)}
        shapes |= {f"bi_rnn.bias_ih_{name}": (2048,), f"bi_rnn.bias_hh_{name}": (2048,)}
    return shapes | {"linear.weight": (12, 1024), "linear.bias": (12,)}


@pytest.fixture(scope="session")
def get_horizonnet_shapes():
    return _get_horizonnet_shapes


@pytest.fixture
def hub_files(monkeypatch):
    """Mock the hub with the returned dict of paths by (repo, filename). Other downloads raise ConnectionError."""
    paths = {}

    def download_file(repo, filename, revision=None):
        if (repo, filename) not in paths:
            raise ConnectionError
        return str(paths[repo, filename])

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    return paths


@pytest.fixture(scope="session")
def make_noise_images():
    """Return a function that creates a batch of uniform noise, with a different focal length per frame."""

    def make_images(frame_count=2, height=19, width=26):
        rgb = torch.rand(frame_count, 3, height, width, generator=torch.Generator().manual_seed(1))
        focals = [width * (1 + index / 2) for index in range(frame_count)]
        return Images(rgb, torch.tensor([[focal, focal, (width - 1) / 2, (height - 1) / 2] for focal in focals]))

    return make_images


@pytest.fixture(scope="session")
def load_on_cpu():
    def load_specialist(specialist):
        specialist.load(torch.device("cpu"))
        return specialist

    return load_specialist


@pytest.fixture(scope="session")
def check_cue_output(make_noise_images):
    """Return a function that asserts that a specialist's output matches its cue and is independent of batching."""

    def check_output(specialist, size=(19, 26)):
        batch = make_noise_images(2, *size)
        last_frame = Images(batch.rgb[1:], batch.intrinsics[1:])
        batch_output = validate_output("test", specialist.cue, batch, specialist(batch))
        frame_output = validate_output("test", specialist.cue, last_frame, specialist(last_frame))
        torch.testing.assert_close(batch_output.value[1:], frame_output.value, atol=1e-3, rtol=0)
        torch.testing.assert_close(batch_output.log_variance[1:], frame_output.log_variance, atol=1e-2, rtol=0)
        assert not torch.equal(*batch_output.value)
        return batch_output

    return check_output
