"""The pretrained models' warm latency against Depth Anything V2 Small, in PyTorch and in ONNX Runtime."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import thirdeye
from measure import DEVICE, measure_seconds, print_heading, print_row
from prediction import render_still
from thirdeye.fusion.onnx_export.tracer import trace_module
from thirdeye.fusion.prediction.export import export_onnx
from thirdeye.fusion.prediction.export_checks import create_cpu_session
from thirdeye.specialists.dinov2.backbone import normalize_imagenet
from thirdeye.specialists.dinov2.cpu import replace_linears_with_convolutions

PEER_LABEL, PEER_SIZE = "Depth Anything V2 Small at 518x686", (518, 686)
RUN_LABELS = {"shipped": "shipped, backbone at 252x336", "shipped-fast": "shipped-fast, backbone at 168x224"}
TRIAL_COUNT = 5


def build_depth_anything_small() -> nn.Module:
    """Return Depth Anything V2 Small, the default of `transformers`, with random weights. Timings are unaffected."""
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation

    return DepthAnythingForDepthEstimation(DepthAnythingConfig()).eval().requires_grad_(False)


def run_peer(network: nn.Module, size: tuple[int, ...], image: Tensor) -> dict[str, Tensor]:
    """Return the "depth" of `network` at `size`, for `image`, (1, 518, 686, 3) uint8."""
    depth = network(normalize_imagenet(image.float().permute(0, 3, 1, 2) / 255)).predicted_depth
    return {"depth": F.interpolate(depth[:, None], size, mode="bilinear")}


def resize_for_peer(rgb: np.ndarray) -> np.ndarray:
    """Return `rgb`, (H, W, 3) uint8, as the peer's input, (1, 518, 686, 3)."""
    return cv2.resize(rgb, PEER_SIZE[::-1], interpolation=cv2.INTER_CUBIC)[None]


def compare_latencies(title: str, predictors: dict[str, Callable[[], object]]) -> None:
    """Time `predictors` in interleaved trials, and print each median under `title` with its speed-up over the first."""
    trials = [list(map(measure_seconds, predictors.values())) for _ in range(TRIAL_COUNT + 1)][1:]  # after a warm-up
    medians = list(map(statistics.median, zip(*trials, strict=True)))
    print_heading(title)
    for label, seconds in zip(predictors, medians, strict=True):
        print_row(label, seconds, f"s, {medians[0] / seconds:.1f}x as fast")


def benchmark_photo() -> None:
    """Time one image with each pretrained model and with Depth Anything, in each runtime."""
    rgb = render_still("room", 0).rgb
    size = rgb.shape[:2]

    @torch.inference_mode()
    def predict_with_peer(network: nn.Module) -> Tensor:
        return run_peer(network, size, torch.from_numpy(resize_for_peer(rgb)).to(DEVICE))["depth"].cpu()

    peers = build_depth_anything_small(), replace_linears_with_convolutions(build_depth_anything_small())
    predictors: dict[str, Callable[[], object]] = {
        label: partial(predict_with_peer, peer.to(DEVICE))
        for label, peer in zip((PEER_LABEL, "the same, with linear layers as convolutions"), peers, strict=True)
    }
    predictors |= {label: partial(thirdeye.load(run), rgb) for run, label in RUN_LABELS.items()}
    compare_latencies("One photo of 480x640, warm, in PyTorch", predictors)

    peer_inputs = {"image": torch.from_numpy(resize_for_peer(rgb))}
    peer_session = create_cpu_session(trace_module(partial(run_peer, build_depth_anything_small(), size), peer_inputs))
    predictors = {
        f"{PEER_LABEL}, PyTorch": predictors[PEER_LABEL],
        PEER_LABEL: lambda: peer_session.run(None, {"image": resize_for_peer(rgb)}),
    }
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        for run, label in RUN_LABELS.items():
            for int8 in False, True:
                export_onnx(path, Path(run), size, int8=int8)
                session = create_cpu_session(onnx.load(path))
                predictors[label + ", int8" * int8] = partial(session.run, None, {"image": rgb[None]})
    compare_latencies("The same in ONNX Runtime, on the CPU", predictors)
