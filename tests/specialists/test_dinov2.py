"""The default specialists, with a small generated backbone in place of DINOv2."""

import dataclasses
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch

import thirdeye
from thirdeye.common.errors import DataError
from thirdeye.fusion.prediction import export_int8
from thirdeye.specialists import registry
from thirdeye.specialists.core.base import Images, validate_output
from thirdeye.specialists.core.weights import compute_checksum
from thirdeye.specialists.dinov2 import backbone
from thirdeye.specialists.dinov2.cpu import convert_to_bfloat16, replace_linears_with_convolutions
from thirdeye.specialists.dinov2.specialist import CUES_BY_BACKBONE

EXTRACT = "extract --dataset scenes --scenes 9 --kinds room --size 40x56"


@pytest.fixture
def small_backbone(monkeypatch, tmp_path):
    """Replace DINOv2-S by a one-block model, and return a list with one item per forward pass."""
    torch.manual_seed(0)
    create_model, forward_passes = timm.create_model, []

    def create_shallow_model(name, **options):
        model = create_model(name, depth=1, **options)
        model.patch_embed.register_forward_hook(lambda *_: forward_passes.append(1))
        return model

    original = backbone.BACKBONES["dinov2-s"]
    safetensors.torch.save_file(
        create_shallow_model(original.architecture).state_dict(), file := tmp_path / "model.safetensors"
    )
    monkeypatch.setattr(timm, "create_model", create_shallow_model)
    monkeypatch.setattr(backbone, "download_from_hub", lambda *_: file)
    shallow = dataclasses.replace(
        original, checksum=compute_checksum(file), layers=(0,), context_layers=(0,), context_channels=24
    )
    monkeypatch.setitem(backbone.BACKBONES, "dinov2-s", shallow)
    backbone._load_network.cache_clear()
    return forward_passes


@pytest.mark.parametrize(("name", "cue"), [(name, cue) for name, cues in CUES_BY_BACKBONE.items() for cue in cues])
def test_pretrained_head_matches_declaration(monkeypatch, name, cue):
    monkeypatch.setattr(backbone, "get_network", lambda *_: None)
    specialist = registry.build_specialist(cue, name)
    specialist.load(torch.device("cpu"))
    images = Images(torch.rand(2, 3, 37, 50), torch.tensor([[40.0, 40, 25, 18]] * 2))
    images.shared(specialist.backbone, lambda: dict(enumerate(torch.randn(24, 2, 12, specialist.backbone.width))))
    with torch.no_grad():
        assert validate_output(name, specialist.cue, images, specialist(images)).log_variance.std() > 0
    expected_datasets = ["nyu", "scenes (street)"] if "context" in cue else ["nyu", "scenes (street)", "scenes (room)"]
    if name == "dinov2-b" and cue != "context":
        varied_scenes = "scenes (tabletop, figures, garden, landscape, varied-room, varied-street)"
        expected_datasets = [
            "nyu",
            varied_scenes,
            varied_scenes,
            "scenes (street)",
            "scenes (room)",
            *([] if cue == "edges" else ["kitti"]),
        ]
    assert [record.split(":")[0] for record in specialist.fitted_on()] == expected_datasets


@pytest.mark.slow
def test_fitted_heads_share_one_backbone_pass(cli, small_backbone):
    cli(EXTRACT, "--preset classical")
    options = cli("specialists fit --cache store/scenes.zarr --preset fast --epochs 15").stdout.splitlines()[-1]
    classical = cli.json("specialists score --cache store/scenes.zarr --split train")["cues"]
    small_backbone.clear()
    assert set(cli.json(EXTRACT, options)["computed"].values()) == {27}
    assert len(small_backbone) == 4  # one batch for each of two views in each of two shards
    fitted = cli.json("specialists score --cache store/scenes.zarr --split train")["cues"]
    assert fitted["normals"]["scores"]["mean_angle"] < classical["normals"]["scores"]["mean_angle"]
    assert cli.json("cache info store/scenes.zarr")["cues"][0]["fitted_on"] == [
        "scenes (room): 21 training frames at 40x56"
    ]
    assert "exists" in cli.fails("specialists fit --cache store/scenes.zarr --preset fast")
    assert "no head to fit" in cli.fails("specialists fit --cache store/scenes.zarr --preset classical --out other")

    tensors = safetensors.torch.load_file("heads/edges.safetensors")
    tensors["renamed"] = tensors.pop("out.bias")
    safetensors.torch.save_file(tensors, "renamed.safetensors")
    assert "lacks out.bias" in cli.fails(EXTRACT, "--weights edges=renamed.safetensors")
    assert "fitted for normals=dinov2-s" in cli.fails(EXTRACT, "--weights edges=heads/normals.safetensors")


def write_random_heads():
    """Write an untrained head for each cue of DINOv2-S, and return their paths by cue."""
    paths = {cue: Path(f"{cue}.safetensors") for cue in CUES_BY_BACKBONE["dinov2-s"]}
    for cue, path in paths.items():
        specialist = registry.build_specialist(cue, "dinov2-s")
        head = specialist.create_head()
        if cue == "context":
            torch.nn.init.orthogonal_(head.axes)
        path.write_bytes(specialist.serialize_head(head, []))
    return paths


def test_onnx_export_matches_pytorch(cli, small_backbone, monkeypatch, write_frame):
    for index, split in enumerate(["train", "train", "val", "val", "test"]):
        write_frame("photos", str(index), index, split, (40, 56))
    options = {"weights": write_random_heads(), "mirror": False, "depth_scale": 1000, "focal": 50}
    thirdeye.train(thirdeye.extract("folder", "photos", preset="fast", **options).cache, "run", steps=2)
    Path("lens.yaml").write_text("{intrinsics: [100, 100, 60, 48], resolution: [130, 90], D: [-0.1, 0, 0, 0]}")
    monkeypatch.setattr(backbone, "cpu_has_bfloat16", lambda: True)  # the export must still be float32
    assert cli.json("export --run run --camera lens.yaml")["tensorrt_errors"] == []
    monkeypatch.setattr(backbone, "cpu_has_bfloat16", lambda: False)
    rgb = np.random.default_rng(0).integers(0, 256, (1, 90, 130, 3), np.uint8)
    (depth,) = onnxruntime.InferenceSession("thirdeye.onnx").run(None, {"image": rgb})
    np.testing.assert_allclose(depth, thirdeye.load("run", camera="lens.yaml")(rgb), rtol=1e-3)

    result = cli.json("export --run run --int8 --out int8.onnx")
    assert "validation frames of" in result["int8"]["frames"]
    assert abs(result["int8"]["abs_rel"] - result["int8"]["float_abs_rel"]) < 0.002
    block_weight_count = 12 * 384**2  # each takes three bytes less
    assert Path("int8.onnx").stat().st_size < Path("thirdeye.onnx").stat().st_size - 2.9 * block_weight_count
    assert result["tensorrt_errors"] == ["DynamicQuantizeLinear", "MatMulInteger"]

    monkeypatch.setattr(export_int8, "MAX_ABS_REL_INCREASE", -1)
    assert "raises AbsRel" in cli.fails("export --run run --int8 --out rejected.onnx")
    assert not Path("rejected.onnx").exists()


def test_bfloat16_features_match_float32():
    torch.manual_seed(0)
    network = timm.create_model("vit_small_patch14_dinov2", depth=2, img_size=56, init_values=1.0).eval()
    with torch.no_grad():
        reference = network.forward_features(images := torch.randn(2, 3, 56, 56))
        error = (convert_to_bfloat16(network).forward_features(images) - reference).norm() / reference.norm()
    assert 0 < error < 0.02


def test_rejects_unknown_backbone_weights(small_backbone):
    Path("model.safetensors").write_bytes(b"other")
    with pytest.raises(DataError, match=r"model\.safetensors"):
        backbone.get_network(backbone.BACKBONES["dinov2-s"], torch.device("cpu"))


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 7, 3, 5)])
def test_convolution_matches_linear_layer(shape):
    layer, x = torch.nn.Sequential(torch.nn.Linear(5, 4)), torch.rand(shape)
    expected = layer(x)
    torch.testing.assert_close(replace_linears_with_convolutions(layer)(x), expected)
    assert type(layer[0]) is not torch.nn.Linear
