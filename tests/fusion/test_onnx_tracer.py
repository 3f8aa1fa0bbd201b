"""The ONNX tracer and the TensorRT check, on single operators. PyTorch and ONNX Runtime are the references."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from thirdeye.fusion.onnx_export.tensorrt import list_tensorrt_errors
from thirdeye.fusion.onnx_export.tracer import UntraceableError, trace_module
from thirdeye.fusion.onnx_export.weights import list_large_products, quantize_products

SHAPE = 2, 4, 6, 8
WEIGHTS = torch.randn(4, 4, 3, 3, generator=torch.Generator().manual_seed(0))
CHANNEL_VALUES = torch.tensor([0.5, 1, 2, 3])


def write_through_views(x):
    result = x.clone()
    row = result[:, :, 1]
    result[:, 0] = 3
    result[..., ::2] += x[..., 1::2]
    row.mul_(2)
    return result + row[:, :, None]


def write_into_constant(x):
    result = torch.ones(SHAPE)
    unwritten_sum = result + x
    result[:, 1:3] = x[:, :2]
    return result * unwritten_sum


FUNCTIONS = {
    "antialiased bilinear": lambda x: F.interpolate(x, (4, 5), mode="bilinear", antialias=True),
    "antialiased bicubic": lambda x: F.interpolate(x, (9, 3), mode="bicubic", antialias=True),
    "bicubic": lambda x: F.interpolate(x, (7, 11), mode="bicubic", align_corners=True),
    "bilinear": lambda x: F.interpolate(x, (1, 13), mode="bilinear") + F.interpolate(x, (5, 13), mode="bilinear"),
    "aligned bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    "fractional scale": lambda x: F.interpolate(x, scale_factor=(1.3, 0.7), mode="bilinear"),
    "nearest": lambda x: F.interpolate(x, (9, 5)),
    "adaptive pooling": lambda x: F.adaptive_avg_pool2d(x, (4, 3)) + F.adaptive_avg_pool2d(x, 1),
    "pooling": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False) + F.max_pool2d(x, 2) * F.avg_pool2d(x, 2),
    "convolution": lambda x: F.conv2d(x, WEIGHTS[:, :2], CHANNEL_VALUES, (2, 1), (1, 2), 2, 2),
    "transposed convolution": lambda x: F.conv_transpose2d(x, WEIGHTS, None, 2, 1, 1),
    "padding": lambda x: F.pad(F.pad(F.pad(x, (1, 2, 0, 1), "reflect"), (1, 0, 2, 0), "replicate"), (2, -1), value=3),
    "circular padding": lambda x: F.pad(x, (1, 2, 0, 0), "circular"),
    "pixel shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).flip(2), 4),
    "unfold": lambda x: F.unfold(x, (2, 3), (2, 1), (1, 2), (1, 2)),
    "sliding window": lambda x: x.unfold(3, 3, 2),
    "grid sample": lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), padding_mode="border", align_corners=True),
    "norms": lambda x: F.group_norm(x, 2, CHANNEL_VALUES, -CHANNEL_VALUES) + F.layer_norm(x, (6, 8)) + F.normalize(x),
    "batch norm": lambda x: F.batch_norm(x, -CHANNEL_VALUES, CHANNEL_VALUES, CHANNEL_VALUES) + F.instance_norm(x),
    "activations": lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") + F.silu(x) + F.softplus(x, 4) + F.selu(x),
    "piecewise activations": lambda x: F.leaky_relu(x) + F.relu6(4 * x) + F.hardswish(x) + x.clamp(min=0, max=0.5),
    "attention": lambda x: F.scaled_dot_product_attention(x, x.flip(2), 2 * x, is_causal=True),
    "matrix products": lambda x: torch.baddbmm(x[0, :, :1, :6], x[0], x[1].mT, beta=2, alpha=3) @ x[0, 0, :, 0],
    "hypot": lambda x: x.hypot(x.flip(3)),
    "einsum": lambda x: torch.einsum("bchw,bdhw->bcd", x, x),
    "arithmetic": lambda x: torch.sub(1 - x, x**2, alpha=3).addcmul(x, x, value=-1) / 2**x + x.abs().log1p().rsqrt(),
    "logic": lambda x: torch.where((x > 0) & ~(x >= 1) | (x != x), x, 2).masked_fill((x < -1).any(1, True), 5),
    "reductions": lambda x: x.std((1, 2)) + x.amax((1, 2)) + x.sum() + x.max() + x.logsumexp((1, 2)).cumsum(-1),
    "ranking": lambda x: x.sort(2).values[:, :, :3] + x.topk(3, 2).indices + x.gather(2, x.min(2, True).indices),
    "adjacent indices": lambda x: x[:, torch.tensor([[0], [-1]]), x[0, 0, :3].argmax(1) - 6],
    "separated indices": lambda x: x[:, torch.tensor([0, 3]), :, torch.tensor([-1, 2])],
    "rearranging": lambda x: torch.stack(x.roll((1, -2), (2, 3)).unbind(1), -1).repeat(1, 2, 1, 1).chunk(3, 2)[2],
    "writes through views": write_through_views,
    "write into a constant": write_into_constant,
    "in-place reshape": lambda x: (x + 1).unsqueeze_(0).transpose_(1, 2).relu_(),
}


def trace_and_compare(function):
    """Trace `function` on one input, assert that ONNX Runtime matches it on another, and return the model."""
    generator = torch.Generator().manual_seed(0)
    example, x = (torch.randn(SHAPE, generator=generator) for _ in range(2))
    model = trace_module(lambda x: {"y": function(x)}, {"x": example})
    onnx.checker.check_model(model, full_check=True)
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(actual, function(x).detach(), rtol=1e-4, atol=1e-4, strict=True)
    return model


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operator_matches_pytorch_and_suits_tensorrt(name, monkeypatch):
    monkeypatch.setattr(torch.onnx, "export", None)  # these need no fallback, which takes seconds per operator
    assert list_tensorrt_errors(trace_and_compare(FUNCTIONS[name])) == []


def test_operator_without_translation_uses_the_pytorch_exporter():
    lstm = nn.LSTM(8, 3, bidirectional=True).eval()
    assert "LSTM" in {node.op_type for node in trace_and_compare(lambda x: lstm(x[0])[0]).graph.node}


def test_constant_expression_is_folded():
    model = trace_and_compare(lambda x: x + F.interpolate(WEIGHTS[:2], (6, 8), mode="bicubic", antialias=True))
    assert [node.op_type for node in model.graph.node] == ["Add", "Identity"]


def test_int8_product_tolerates_an_outlier_channel():
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(384, 400, generator=generator), torch.randn(9, 384, generator=generator)
    x[:, 5], weight[5] = 100 * x[:, 5], weight[5] / 100
    model = trace_module(lambda x: {"y": x @ weight + (2 * x) @ weight}, {"x": x})
    products = list_large_products(model)
    quantize_products(model, products, {product.input[0]: x.abs().amax(0).numpy() for product in products})
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x.numpy()})
    expected = 3 * (x @ weight).numpy()
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)
    assert model.ByteSize() < 1.1 * weight.numel()


def test_large_lookup_is_not_folded():
    indices = torch.arange(150_000) % 4
    model = trace_and_compare(lambda x: x + WEIGHTS.flatten(1)[:, :8].expand(4, 8)[indices][-1])
    assert model.ByteSize() < 1.1 * indices.nbytes


@pytest.mark.parametrize(
    "function", [lambda x: x if x.sum() > 0 else -x, lambda x: x[x > 0], lambda x: torch.from_numpy(x.numpy())]
)
def test_value_dependent_code_is_rejected(function):
    with pytest.raises(UntraceableError):
        trace_module(lambda x: {"y": function(x)}, {"x": torch.ones(3)})


@pytest.mark.parametrize(
    ("opset", "input_type", "node", "expected"),
    [
        (17, "uint8", "Transpose(x)", ["Transpose on uint8"]),
        (18, "float", 'Resize<antialias=1, mode="linear">(x, , , size)', ["opset 18", "Resize with antialias=1"]),
        (17, "float", "Det(x)", ["Det"]),
        (17, "uint8", "Cast<to=1>(x)", []),
    ],
)
def test_tensorrt_check_names_each_rejection(opset, input_type, node, expected):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> graph ({input_type}[4, 4] x) => (float[] y) '
        f"<int64[2] size = {{2, 2}}> {{ y = {node} }}"
    )
    assert list_tensorrt_errors(model) == expected
