"""Specialists from an ONNX file and a TOML description."""

import re
import sys
from pathlib import Path

import pytest
import torch

from thirdeye.common.errors import PluginError, ResourceError
from thirdeye.specialists.core.base import Images
from thirdeye.specialists.core.cues import EDGES
from thirdeye.specialists.wrappers.onnx import OnnxSpecialist

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

EDGES_TOML = 'model = "net.onnx"\ncue = "edges"\n[output]\nvalue = "gray"\n'


def write_model(path, shape=(1, 3, "h", "w"), gain=1.0, **options):
    """Write a model whose `color` is the input times `gain`, and whose `gray` is its mean, with no channel axis."""
    helper, float_type = onnx.helper, onnx.TensorProto.FLOAT
    nodes = [
        helper.make_node("Mul", ["pixels", "gain"], ["color"]),
        helper.make_node("ReduceMean", ["color"], ["gray"], axes=[1], keepdims=0),
    ]
    outputs = [helper.make_tensor_value_info(name, float_type, None) for name in ("color", "gray")]
    constant = onnx.numpy_helper.from_array(torch.tensor(gain).numpy(), "gain")
    graph = helper.make_graph(
        nodes, "test", [helper.make_tensor_value_info("pixels", float_type, shape)], outputs, [constant]
    )
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path, **options)
    return path


@pytest.fixture
def build_onnx(tmp_path):
    write_model(tmp_path / "net.onnx")

    def build_from_description(text, weights=None):
        (tmp_path / "net.toml").write_bytes(text.encode())
        return OnnxSpecialist(tmp_path / "net.toml", weights)

    return build_from_description


def test_description_with_bom_and_crlf_is_read(build_onnx, load_on_cpu, check_cue_output, make_noise_images):
    specialist = build_onnx("\ufeff" + EDGES_TOML.replace("\n", "\r\n"))
    assert (specialist.cue, specialist.variance) == (EDGES, "disagreement between mirrored views")
    value, _ = check_cue_output(load_on_cpu(specialist))
    torch.testing.assert_close(value, make_noise_images().rgb.mean(1, keepdim=True))


def test_custom_cue_uses_described_preprocessing_and_variance(build_onnx, load_on_cpu, tmp_path):
    write_model(tmp_path / "net.onnx", (1, 3, 8, 12))
    specialist = build_onnx("""
        model = "net.onnx"
        cue = { name = "tint", channels = 3, low = -5, high = 5, stride = 8 }
        input = { size = [8, 12], channels = "bgr", scale = 10, mean = [1, 2, 3], std = [2, 4, 1] }
        output = { value = "color", log_variance = "gray" }
    """)
    rgb = torch.tensor([0.1, 0.4, 0.9])[:, None, None].expand(2, 3, 19, 26)
    value, log_variance = load_on_cpu(specialist)(Images(rgb, torch.ones(2, 4)))
    torch.testing.assert_close(value, torch.tensor([4, 0.5, -2])[:, None, None].expand(2, 3, 3, 4))
    torch.testing.assert_close(log_variance, torch.full((2, 1, 3, 4), 2.5 / 3))
    assert specialist.variance == "given by the specialist"


def test_normals_have_unit_length_and_mirroring_negates_x(build_onnx, load_on_cpu):
    specialist = load_on_cpu(build_onnx(EDGES_TOML.replace("edges", "normals").replace("gray", "color")))
    rgb = torch.tensor([0.3, 0.4, 0])[:, None, None].expand(1, 3, 16, 16)
    value, log_variance = specialist(Images(rgb, torch.ones(1, 4)))
    assert value[0, :, 1, 1].tolist() == pytest.approx([0.6, 0.8, 0])
    assert log_variance[0, 0, 1, 1].exp() == pytest.approx(1.2**2 / 2 / 3, abs=1e-3)


def test_identity_changes_only_with_weights_or_preprocessing(build_onnx, tmp_path):
    original_identity = build_onnx(EDGES_TOML).identity()
    assert build_onnx(f'# a comment\nlicence = "MIT"\n{EDGES_TOML}').identity() == original_identity
    assert build_onnx(EDGES_TOML, write_model(tmp_path / "same.onnx")).identity() == original_identity
    assert build_onnx(EDGES_TOML, write_model(tmp_path / "other.onnx", gain=0.5)).identity() != original_identity
    assert build_onnx(f'{EDGES_TOML}[input]\nchannels = "bgr"').identity() != original_identity


@pytest.mark.parametrize("location", ["tensors.bin", "é" * 70 + ".bin"], ids=["short", "over 127 bytes"])
def test_external_data_is_loaded_and_hashed(build_onnx, load_on_cpu, make_noise_images, tmp_path, location):
    write_model(tmp_path / "net.onnx", save_as_external_data=True, location=location, size_threshold=0)
    specialist = build_onnx(EDGES_TOML)
    original_identity = specialist.identity()
    (tmp_path / location).write_bytes(bytes(4))
    assert specialist.identity() != original_identity
    assert load_on_cpu(specialist)(make_noise_images()).value.max() == 0


def test_external_data_of_subgraph_is_listed(build_onnx, tmp_path):
    tensor = onnx.numpy_helper.from_array(torch.ones(1).numpy(), "nested")
    onnx.external_data_helper.set_external_data(tensor, "nested.bin")
    branch = onnx.helper.make_graph([onnx.helper.make_node("Constant", [], ["y"], value=tensor)], "branch", [], [])
    graph = onnx.helper.make_graph([onnx.helper.make_node("If", ["x"], ["y"], then_branch=branch)], "test", [], [])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "net.onnx")
    assert build_onnx(EDGES_TOML).list_model_files() == [tmp_path / "net.onnx", tmp_path / "nested.bin"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[output]", "[output", r"net.toml.*line 3"),
        ("[output]", "[input]\nmeen = 1\n[output]", r"net.toml.*input.meen"),
        ("[output]", "[input]\nstd = [1, 0, 1]\n[output]", r"input.std.1"),
        ('"edges"', '"edge"', r"edges, normals.*'edge'"),
        ('"edges"', '{ name = "haze", channels = 1, low = 1, high = 0 }', "low must be below high"),
        ("net.onnx", "absent.onnx", r"absent.onnx.*'model'"),
        ("net.onnx", "net.toml", r"net.toml as ONNX"),
        ("net.onnx", "fixed.onnx", r"shape \(1, 3, 19, 26\); it declares \[1, 3, 8, 8\].*'size'"),
        ("gray", "absent", "no output absent; it has color, gray"),
        ("gray", "color", r"shape \(1, 3, 19, 26\), not \(1, 1, h, w\)"),
    ],
)
def test_invalid_description_raises_plugin_error(
    build_onnx, load_on_cpu, make_noise_images, tmp_path, old, new, message
):
    write_model(tmp_path / "fixed.onnx", (1, 3, 8, 8))
    with pytest.raises(PluginError, match=message):
        specialist = build_onnx(EDGES_TOML.replace(old, new))
        specialist.identity()
        load_on_cpu(specialist)(make_noise_images())


def test_missing_description_raises_plugin_error(tmp_path):
    with pytest.raises(PluginError, match=r"absent.toml"):
        OnnxSpecialist(tmp_path / "absent.toml")


@pytest.mark.parametrize(("package", "expected"), [("onnxruntime", "pip install onnxruntime"), ("onnx", r"\[onnx\]")])
def test_missing_package_raises_resource_error(build_onnx, monkeypatch, package, expected):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ResourceError, match=expected):
        build_onnx(EDGES_TOML).identity()


def test_documented_descriptions_are_valid(build_onnx):
    manual = (Path(__file__).parents[2] / "docs" / "paper-specialists.md").read_text("utf-8")
    examples = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert [build_onnx(example).cue.name for example in examples] == ["normals", "haze"]


def test_input_size_is_limited(build_onnx):
    with pytest.raises(PluginError, match="4096"):
        build_onnx(EDGES_TOML + "[input]\nsize = [100000, 100000]\n")
