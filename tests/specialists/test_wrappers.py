"""Third-party models as specialists, compared with their own libraries on small generated checkpoints."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image

import thirdeye
from thirdeye.common.errors import ConfigurationError
from thirdeye.common.geometry.tensors import compute_rays
from thirdeye.fusion.onnx_export.tensorrt import list_tensorrt_errors
from thirdeye.fusion.onnx_export.tracer import trace_module
from thirdeye.pipeline.cache import Cache
from thirdeye.specialists import registry
from thirdeye.specialists.runner import load_specialist
from thirdeye.specialists.wrappers.depth_models import compute_short_side_size
from thirdeye.specialists.wrappers.moge import estimate_depth_shift

ENCODER_OPTIONS = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
STAGE_OPTIONS = {"out_indices": [1, 2, 3, 4], "reshape_hidden_states": False}
NECK_OPTIONS = {"neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8}


def make_depth_anything_config(**overrides):
    backbone = transformers.Dinov2Config(**ENCODER_OPTIONS, **STAGE_OPTIONS, image_size=56, patch_size=14)
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=16, **NECK_OPTIONS, **overrides
    )
    size = {"height": 56, "width": 56}
    return config, transformers.DPTImageProcessor(size=size, keep_aspect_ratio=True, ensure_multiple_of=14)


def make_dpt_config():
    config = transformers.DPTConfig(
        **ENCODER_OPTIONS, **NECK_OPTIONS, intermediate_size=16, image_size=64, backbone_out_indices=[0, 1, 2, 3]
    )
    return config, transformers.DPTImageProcessor(size={"height": 64, "width": 64})


def make_zoedepth_config():
    backbone = transformers.Dinov2Config(**ENCODER_OPTIONS, **STAGE_OPTIONS, image_size=64, patch_size=16)
    config = transformers.ZoeDepthConfig(
        backbone_config=backbone, **NECK_OPTIONS, bottleneck_features=8, bin_embedding_dim=8
    )
    return config, transformers.ZoeDepthImageProcessor(size={"height": 64, "width": 64}, ensure_multiple_of=32)


def make_depth_pro_config():
    encoder = {"model_type": "dinov2", **ENCODER_OPTIONS, "image_size": 32, "patch_size": 8}
    config = transformers.DepthProConfig(
        **dict.fromkeys(("image_model_config", "patch_model_config", "fov_model_config"), encoder),
        patch_size=32, fusion_hidden_size=8, intermediate_hook_ids=[1, 0], intermediate_feature_dims=[8, 8],
        scaled_images_feature_dims=[8, 8, 8], use_fov_model=True,
    )  # fmt: skip
    return config, transformers.DepthProImageProcessor(size={"height": 128, "width": 128})


def save_model(directory, config, processor):
    """Save a random model. Positive convolution weights make its output smooth, and prevent clipping at zero."""
    torch.manual_seed(0)
    model = transformers.AutoModelForDepthEstimation.from_config(config)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d) and "embeddings" not in name:
            torch.nn.init.uniform_(layer.weight, 0, 2 / layer.weight[0].numel())
            if layer.bias is not None:
                torch.nn.init.constant_(layer.bias, 0.2)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return Path(directory)


@pytest.mark.parametrize(
    ("make_config", "prefix", "kind"),
    [
        (make_depth_anything_config, "", "inverse"),
        (lambda: make_depth_anything_config(depth_estimation_type="metric", max_depth=20), "", "metres"),
        (make_dpt_config, "inverse:", "inverse"),
        (make_zoedepth_config, "", "metres"),
        (make_depth_pro_config, "", "metres"),
    ],
)
def test_each_family_matches_transformers_pipeline(make_config, prefix, kind):
    directory = save_model("model", *make_config())
    coarse = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
    image = Image.fromarray(coarse).resize((56, 42), Image.Resampling.BICUBIC)
    pipeline = transformers.pipeline("depth-estimation", str(directory))
    if pipeline.model.config.model_type == "depth_anything":  # its publisher puts the target size on the short side
        pipeline.image_processor.size = type(pipeline.image_processor.size)(height=56, width=70)
        pipeline.image_processor.keep_aspect_ratio = False
    expected, focal = pipeline(image)["predicted_depth"], 50.0
    if make_config is make_depth_pro_config:
        degrees = pipeline.model(**pipeline.image_processor(image, return_tensors="pt")).field_of_view.item()
        focal = 28 / np.tan(np.radians(degrees) / 2)

    specialist = registry.build_specialist("prior", *registry.pin_name(f"hf:{prefix}model"))
    specialist.load(torch.device("cpu"))
    rgb = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255
    actual = specialist(thirdeye.Images(rgb, torch.tensor([[focal, focal, 27.5, 20.5]], dtype=torch.float32)))[0, 0]
    assert specialist.cue.prior == kind and expected.std() > 0
    actual = actual if kind == "metres" else actual * expected.mean() / actual.mean()
    assert (actual - expected).abs().mean() < 0.1 * (expected - expected.mean()).abs().mean()


@pytest.mark.parametrize(
    ("image_size", "expected"),
    [
        ((288, 384), (518, 686)),
        ((1152, 1536), (518, 686)),
        ((700, 400), (910, 518)),
        ((375, 1242), (518, 1722)),
        ((16, 4096), (14, 2072)),
    ],
)
def test_depth_anything_input_has_518_pixels_on_short_side(image_size, expected):
    assert tuple(compute_short_side_size(image_size, 518, 14).values()) == expected


@pytest.mark.parametrize(("revision", "expected_sizes"), [("1", [(42, 56), (56, 70)]), ("2", [(56, 70), (56, 70)])])
def test_recorded_revision_selects_depth_anything_input_size(revision, expected_sizes):
    save_model("model", *make_depth_anything_config())
    name, weights = registry.pin_name("hf:model")
    latest = registry.build_specialist("prior", name, weights)
    _, specialist = load_specialist("prior", name, weights, torch.device("cpu"), revision, latest.identity())
    input_sizes = []
    specialist.model.register_forward_pre_hook(
        lambda _, args, kwargs: input_sizes.append(kwargs["pixel_values"].shape[2:]), with_kwargs=True
    )
    for image_size in (24, 32), (120, 160):  # a cached frame, and the photo that `predict` passes
        specialist(thirdeye.Images(torch.rand(1, 3, *image_size), torch.ones(1, 4)))
    assert input_sizes == expected_sizes and latest.revision == "2"


def test_ambiguous_or_untrusted_model_is_rejected(cli, cache):
    def get_error(name, **config):
        Path(name).mkdir(exist_ok=True)
        Path(name, "config.json").write_text(json.dumps(config))
        return cli.fails(f"extract --dataset folder --root photos --specialist prior=hf:{name}")

    assert "hf:metres:mine" in get_error("mine", model_type="dpt")
    assert "'glpn' model" in get_error("mine", model_type="glpn")
    assert "called metric" in get_error("DA-Metric", model_type="depth_anything")
    assert "never runs" in get_error("mine", model_type="zoedepth", _attn_implementation_internal="someone/kernel")
    assert "Cannot load" in get_error("mine", model_type="zoedepth")
    assert "neither a directory" in cli.fails("predict photos --out depth --prior hf:./absent")
    assert "prior" not in Cache.open(cache).manifest.cues


def test_hub_model_is_pinned_and_its_code_not_run(monkeypatch):
    commit, repo = "a" * 40, Path("hub/models--owner--model").absolute()
    directory = save_model(repo / "snapshots" / commit, *make_depth_anything_config())
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    (directory / "own.py").write_text("open('ran', 'w')")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoModelForDepthEstimation": "own.Net"}})
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
    name, _ = registry.pin_name("hf:owner/model")
    registry.build_specialist("prior", name).load(torch.device("cpu"))
    assert name == f"hf:owner/model@{commit}" and not Path("ran").exists()


def test_local_prior_trains_and_exports(cli, cache):
    save_model("model", *make_depth_anything_config())
    cli("extract --dataset folder --root photos --preset none --specialist prior=hf:model")
    cli("train --cache", cache, "--run run --steps 2")
    shutil.rmtree("model")
    result = cli.json("eval --run run")
    assert result["prior"]["abs_rel"] > 0 and result["aligned"]["abs_rel"] > 0
    photo = Image.open("photos/test/images/35.png").resize((96, 64))
    assert thirdeye.load("run").predict(photo).log_depth.shape == (64, 96)
    result = cli.json("export --run run --size 64x96 --sky --uncertainty")
    assert result["difference"] < 1e-3 and result["tensorrt_errors"] == []


def export_prior(specialist):
    """Trace `specialist`, check it against TensorRT, and return its ONNX and PyTorch outputs for another image."""

    def compute_outputs(rgb):
        return {"prior": specialist(thirdeye.Images(rgb, torch.tensor([[50, 50, 27.5, 20.5]])))}

    example, rgb = torch.rand(2, 1, 3, 42, 56, generator=torch.Generator().manual_seed(0))
    proto = trace_module(compute_outputs, {"rgb": example})
    assert list_tensorrt_errors(proto) == []
    (actual,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"rgb": rgb.numpy()})
    return actual, compute_outputs(rgb)["prior"].numpy()


@pytest.mark.parametrize(("make_config", "prefix"), [(make_dpt_config, "inverse:"), (make_depth_pro_config, "")])
def test_prior_family_exports(load_on_cpu, make_config, prefix):
    save_model("model", *make_config())
    specialist = load_on_cpu(registry.build_specialist("prior", *registry.pin_name(f"hf:{prefix}model")))
    np.testing.assert_allclose(*export_prior(specialist), rtol=1e-3)


def test_zoedepth_export_selects_between_two_heads(load_on_cpu):
    config, processor = make_zoedepth_config()
    config.bin_configurations = [
        {"name": name, "n_bins": 4, "min_depth": 0.001, "max_depth": max_depth}
        for name, max_depth in (("nyu", 10.0), ("kitti", 80.0))
    ]
    config.bin_centers_type, config.num_patch_transformer_layers = "normed", 4
    config.patch_transformer_hidden_size, config.patch_transformer_intermediate_size = 128, 8
    config.patch_transformer_num_attention_heads = 2
    save_model("model", config, processor)
    specialist = load_on_cpu(registry.build_specialist("prior", *registry.pin_name("hf:model")))
    mean_depths = []
    for head_biases in (9, 0), (0, 9):
        specialist.model.metric_head.mlp_classifier.linear2.bias.copy_(torch.tensor(head_biases))
        actual, expected = export_prior(specialist)
        np.testing.assert_allclose(actual, expected, rtol=1e-3)
        mean_depths.append(actual.mean())
    assert mean_depths[1] > 2 * mean_depths[0]


def make_scene(size=(48, 64), focal=70):
    """Return the points, (3, H, W), of a floor and a wall at 6 m, and a valid mask that excludes the sky above."""
    directions = compute_rays(torch.tensor([[focal, focal, (size[1] - 1) / 2, (size[0] - 1) / 2]]), size)[0]
    return directions * (1.2 / directions[1].clamp(min=0.2)), directions[1] > -0.2


@pytest.mark.parametrize("shift", [-5.0, -0.3, 0.0, 4.0])
def test_moge_depth_shift_is_recovered(shift):
    points, mask = make_scene()
    points[2] -= shift
    assert estimate_depth_shift(points.where(mask, torch.nan), mask).item() == pytest.approx(shift, abs=1e-3)


def test_moge_depth_shift_exports():
    points, mask = make_scene()
    points[2] -= 4
    inputs = {"points": points, "mask": mask}
    proto = trace_module(lambda points, mask: {"shift": estimate_depth_shift(points, mask)}, inputs)
    points[2] += 3
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (shift,) = session.run(None, {name: values.numpy() for name, values in inputs.items()})
    assert shift == pytest.approx(1, abs=0.02) and list_tensorrt_errors(proto) == []


def test_moge_outputs_metric_depth_sky_and_normals():
    points, mask = make_scene()
    relative_points = (points / 2 - torch.tensor([0, 0, 1.0])[:, None, None]).permute(1, 2, 0)[None]
    outputs = {
        "points": relative_points,
        "normals": torch.tensor([0, -1.0, 0]).expand_as(relative_points),
        "mask": mask[None] * 0.9,
        "scale": torch.tensor([2.0]),
    }
    helper = onnx.helper
    graph = helper.make_graph(
        [
            helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(tensor.numpy()))
            for name, tensor in outputs.items()
        ],
        "moge",
        [
            helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, "h", "w"]),
            helper.make_tensor_value_info("num_tokens", onnx.TensorProto.INT64, []),
        ],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
    )
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), "model.onnx")
    images, actual = thirdeye.Images(torch.zeros(1, 3, 48, 64), torch.ones(1, 4)), {}
    for cue in "prior", "normals":
        specialist = registry.build_specialist(cue, "moge-2-s", Path("model.onnx").absolute())
        specialist.load(torch.device("cpu"))
        actual[cue] = specialist(images)[0]
    assert actual["prior"][0] == pytest.approx(points[2].where(mask, 1e4), rel=1e-3)
    assert actual["normals"].shape == (3, 12, 16) and (actual["normals"][1] == -1).all()


@pytest.mark.parametrize("owner", ["microsoft", "Ruicheng"])
def test_moge_download_is_found_under_current_and_former_repository(monkeypatch, owner):
    commit, repo = "a" * 40, Path(f"hub/models--{owner}--moge-2-vits-normal-onnx").absolute()
    for name, content in ("refs/main", commit), (f"snapshots/{commit}/model.onnx", "weights"):
        (repo / name).parent.mkdir(parents=True)
        (repo / name).write_text(content)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
    specialist = registry.build_specialist("prior", "moge-2-s")
    assert specialist.identity() == {"weights": hashlib.sha256(b"weights").hexdigest()}
    assert specialist.licence == "CC-BY-NC-SA-4.0" and "microsoft/" in specialist.source


@pytest.fixture
def generated_timm_weights(monkeypatch, tmp_path):
    """Replace downloads of timm weights with randomly initialized ones."""

    def generate_weights(repo, *_):
        if not (path := tmp_path / f"{repo.split('/')[1]}.safetensors").exists():
            torch.manual_seed(0)
            safetensors.torch.save_file(timm.create_model(repo.split("/")[1]).state_dict(), path)
        return path

    monkeypatch.setattr("thirdeye.specialists.wrappers.timm_backbone.download_from_hub", generate_weights)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timm_projection_persists_in_cache_and_run(cli, cache, generated_timm_weights, write_frame, name):
    first = cli.json(f"extract --dataset folder --root photos --preset none --specialist context=timm:{name}")
    write_frame("photos", "40", 40, "train")
    shutil.move(cache, "moved.zarr")
    second = cli.json("extract --dataset folder --cache moved.zarr")
    assert second["fingerprints"] == first["fingerprints"] and second["computed"] == {"context": 1}
    values = thirdeye.open_cache("moved.zarr")["context"]["value"].values
    assert values[:, 0].std() == pytest.approx(2, rel=0.3) and abs(values[:, 0].mean()) < 0.5

    cli("train --cache moved.zarr --run run --steps 1")
    cached = thirdeye.CueDataset("moved.zarr", "test")[0]["context"]
    shutil.rmtree("moved.zarr")
    assert thirdeye.load("run").predict("photos/test/images/35.png").cues["context"] == pytest.approx(cached, abs=0.04)


def test_timm_cue_requires_fitted_head(cli, cache, generated_timm_weights):
    extract = "extract --dataset folder --root photos --specialist normals=timm:test_resnet"
    assert "specialists fit" in cli.fails(extract)
    cli("specialists fit --cache", cache, "--specialist normals=timm:test_resnet --epochs 1 --limit 8")
    assert cli.json(extract, "--weights normals=heads/normals.safetensors")["computed"]["normals"] == 40


def test_unknown_timm_backbone_is_rejected():
    with pytest.raises(ConfigurationError, match="timm:absent"):
        registry.pin_name("timm:absent")


SPECIALIST_SOURCE = """
import thirdeye

class Unbounded(thirdeye.Specialist):
    cue = thirdeye.Cue(name="unbounded", channels=1)

    def __call__(self, images):
        return 900 * images.rgb[:, :1] * float(self.weights.read_text())

class MirrorInconsistent(Unbounded):
    def __call__(self, images):
        red = images.rgb[:, :1]
        return red.where(red < 0.5, red.roll(1, 3) * 3)
"""


def test_specialist_needs_neither_range_nor_variance(cli, cache):
    Path("unbounded.py").write_text(SPECIALIST_SOURCE)
    Path("gain").write_text("1.5")
    cli("extract --dataset folder --root photos --specialist unbounded=unbounded:Unbounded --weights unbounded=gain")
    frame = thirdeye.CueDataset(cache, "test")[0]
    assert frame["unbounded"] == pytest.approx(1350 * frame["image"][:1], rel=5e-4)
    assert np.isfinite(cli.json("train --cache", cache, "--steps 8")["val_abs_rel"])

    cli(
        "specialists fit --cache",
        cache,
        "--specialist unbounded=unbounded:MirrorInconsistent --weights unbounded=gain --limit 8",
    )
    Path("gain").unlink()
    cli(
        "extract --dataset folder --root photos --specialist unbounded=unbounded:MirrorInconsistent --weights "
        "unbounded=heads/unbounded"
    )
    cli("train --cache", cache, "--run run --steps 1")
    shutil.rmtree("heads")
    actual = thirdeye.load("run").predict("photos/test/images/35.png")
    log_variance, red = actual.cues["unbounded_log_variance"][0].numpy(), actual.rgb[..., 0] / 255
    assert log_variance[red > 0.6].mean() > log_variance[red < 0.4].mean() + 3
