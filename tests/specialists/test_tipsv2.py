import math
import re
import shutil
import sys

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from thirdeye.common.errors import ConfigurationError, PluginError, ResourceError, ThirdEyeError
from thirdeye.common.geometry.tensors import resample_maps
from thirdeye.specialists.core.base import Images
from thirdeye.specialists.published.tipsv2 import Tipsv2, render_room_corner, settle_axes

pytestmark = pytest.mark.usefixtures("hub_files")

IMAGE_SIZE = 28
# This permutation differs from its inverse, so a transposition error fails the tests.
MODEL_AXES = torch.tensor([[0.0, -1, 0], [0, 0, 1], [1, 0, 0]])


@pytest.fixture(scope="module")
def model_root(tmp_path_factory):
    """Return a directory of two tiny models: "random" with all three heads, and "trained" to predict in MODEL_AXES."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    backbone_config = transformers.Tipsv2VisionConfig(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=IMAGE_SIZE,
        patch_size=7,
        out_indices=[1, 2],
        reshape_hidden_states=False,
    )
    config = transformers.Tipsv2DptConfig(
        backbone_config=backbone_config, neck_hidden_sizes=[8, 8], reassemble_factors=[2, 1], fusion_hidden_size=8
    )
    root = tmp_path_factory.mktemp("tipsv2")
    transformers.Tipsv2DptForDensePrediction(config).save_pretrained(root / "random")

    model = transformers.Tipsv2DptForNormalEstimation(config)
    rgb, ground_truth = render_room_corner(IMAGE_SIZE)
    target = torch.einsum("ij,bjhw->bihw", MODEL_AXES, ground_truth)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        normals = F.normalize(model(rgb).normals, dim=1)
        F.mse_loss(normals, resample_maps(target, normals.shape[2:])).backward()
        optimizer.step()
    model.save_pretrained(root / "trained")
    return root


@pytest.fixture
def model_copy(model_root, tmp_path):
    return shutil.copytree(model_root / "trained", tmp_path / "model_copy")


@pytest.fixture(scope="module")
def room_normals():
    _, normals = render_room_corner(IMAGE_SIZE)
    return normals[0].flatten(1).T


def test_room_normals_match_camera_rotation():
    rgb, normals = render_room_corner(64)
    assert 0 <= rgb.min() < rgb.max() <= 1
    far_wall, right_wall, floor = normals[0, :, 0, 0], normals[0, :, 0, -1], normals[0, :, -1, 20]
    assert floor.tolist() == pytest.approx([0, -math.cos(math.radians(15)), -math.sin(math.radians(15))], abs=1e-5)
    assert far_wall[0] > 0 > right_wall[0]
    assert max(far_wall[2], right_wall[2]) < 0
    faces = torch.stack([far_wall, right_wall, floor])
    torch.testing.assert_close(faces @ faces.T, torch.eye(3))


@pytest.mark.parametrize("axes", [torch.eye(3), -torch.eye(3), torch.diag(torch.tensor([1.0, -1, -1])), MODEL_AXES])
def test_recovers_axes_from_noisy_normals(room_normals, axes):
    noise = 0.3 * torch.randn(room_normals.shape, generator=torch.Generator().manual_seed(0))
    assert torch.equal(settle_axes(5 * (room_normals + noise) @ axes.T, room_normals), axes.T)


def test_rejects_ambiguous_axes(room_normals):
    frontal = torch.tensor([[0.0, 0, -1]]).expand_as(room_normals)
    for predicted, ground_truth in (frontal, frontal), (frontal, room_normals), (room_normals * math.nan, room_normals):
        with pytest.raises(ValueError, match="35 degrees"):
            settle_axes(predicted, ground_truth)


def test_converts_model_axes_to_camera_axes(model_root, load_on_cpu):
    rgb, expected = render_room_corner(IMAGE_SIZE)
    normals = load_on_cpu(Tipsv2(model_root / "trained"))(Images(rgb, torch.ones(1, 4))).value
    assert F.cosine_similarity(normals, resample_maps(expected, (7, 7))).mean() > 0.9


@pytest.mark.parametrize("size", [(16, 16), (19, 26)])
def test_normals_have_unit_length(model_root, load_on_cpu, check_cue_output, size):
    lengths = check_cue_output(load_on_cpu(Tipsv2(model_root / "trained")), size).value.norm(dim=1)
    torch.testing.assert_close(lengths, torch.ones_like(lengths))


def test_rejects_untrained_model(model_root, load_on_cpu):
    with pytest.raises(PluginError, match=r"axes.*random"):
        load_on_cpu(Tipsv2(model_root / "random"))


def test_rejects_missing_tensor(model_root, model_copy, load_on_cpu):
    state_dict = safetensors.torch.load_file(model_root / "trained" / "model.safetensors")
    missing_key, _ = state_dict.popitem()
    safetensors.torch.save_file(state_dict, model_copy / "model.safetensors")
    with pytest.raises(PluginError, match=f"model_copy.*{re.escape(missing_key.rpartition('.')[2])}"):
        load_on_cpu(Tipsv2(model_copy))


def test_rejects_corrupt_weights(model_copy, load_on_cpu):
    (model_copy / "model.safetensors").write_bytes(b"corrupt")
    with pytest.raises(PluginError, match="model_copy"):
        load_on_cpu(Tipsv2(model_copy))


def test_identity_depends_on_weights(model_root, model_copy):
    (model_copy / "model.safetensors").write_bytes(b"modified")
    assert Tipsv2(model_copy).identity() != Tipsv2(model_root / "trained").identity()


def test_default_weights_come_from_hub(model_root, hub_files):
    hub_files.update({("google/tipsv2-b14-dpt", path.name): path for path in (model_root / "trained").iterdir()})
    assert Tipsv2(None).identity() == Tipsv2(model_root / "trained").identity()


def test_missing_weights_error_names_source(tmp_path):
    pytest.importorskip("transformers")
    for weights in None, tmp_path, tmp_path / "missing":
        with pytest.raises(
            ConfigurationError if weights else ThirdEyeError, match=r"tipsv2-b14-dpt.*preset='classical'"
        ):
            Tipsv2(weights).identity()


def test_missing_transformers_error_names_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ResourceError, match="pip install -U transformers"):
        Tipsv2(None).identity()
