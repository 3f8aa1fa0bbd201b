"""Edges from HED (Xie and Tu 2015), in either of its two public PyTorch releases."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...common.geometry.tensors import resample_maps
from ..core.base import Images
from ..core.cues import EDGES
from ..core.variance import HeadOutput, compute_disagreement_log_variance
from ..core.weights import download_from_hub, load_state_strictly, read_checkpoint
from .base import PublishedSpecialist

HUB_REPO = "lllyasviel/Annotators"
HUB_FILENAME = "ControlNetHED.pth"
# The stage's suffix in Niklaus's keys -> input channels, output channels, number of convolutions.
VGG_STAGES = {"One": (3, 64, 2), "Two": (64, 128, 2), "Thr": (128, 256, 3), "Fou": (256, 512, 3), "Fiv": (512, 512, 3)}
CAFFE_MEAN_BGR = (104.00698793, 116.66876762, 122.67891434)


class HedNetwork(nn.Module):
    """VGG-16 with a side output on each stage.

    Submodules are named as in the selected release, so that load errors quote the checkpoint's keys.

    Args:
        niklaus: If True, build Niklaus's release (BGR input, learned fusion). Otherwise build ControlNet's (RGB input,
            mean of the side logits).
    """

    def __init__(self, niklaus: bool) -> None:
        super().__init__()
        self.niklaus = niklaus
        self.stages: list[tuple[list[nn.Conv2d], nn.Conv2d]] = []
        for stage_index, (suffix, (in_channels, out_channels, conv_count)) in enumerate(VGG_STAGES.items()):
            convs = [nn.Conv2d(in_channels, out_channels, 3, padding=1)]
            convs += [nn.Conv2d(out_channels, out_channels, 3, padding=1) for _ in range(conv_count - 1)]
            side_conv = nn.Conv2d(out_channels, 1, 1)
            self.stages.append((convs, side_conv))
            if niklaus:
                # The keys also count each ReLU, and the max-pool that starts every stage except the first.
                pool_count = min(stage_index, 1)
                convs_by_key = {str(2 * index + pool_count): conv for index, conv in enumerate(convs)}
                self.add_module(f"moduleVgg{suffix}", nn.ModuleDict(convs_by_key))
                self.add_module(f"moduleScore{suffix}", side_conv)
            else:
                block = nn.ModuleDict({"convs": nn.ModuleList(convs), "projection": side_conv})
                self.add_module(f"block{stage_index + 1}", block)
        if niklaus:
            self.moduleCombine = nn.Sequential(nn.Conv2d(len(VGG_STAGES), 1, 1))
        else:
            self.norm = nn.Parameter(torch.empty(1, 3, 1, 1))

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Map `rgb`, (B, 3, H, W) in [0, 1], to the fused logit, (B, 1, H, W), and the side logits, (B, 5, H, W)."""
        image = rgb.flip(1) if self.niklaus else rgb
        mean = rgb.new_tensor(CAFFE_MEAN_BGR)[:, None, None] if self.niklaus else self.norm
        x = 255 * image - mean
        side_outputs = []
        for stage_index, (convs, side_conv) in enumerate(self.stages):
            if stage_index > 0:
                x = F.max_pool2d(x, 2)
            for conv in convs:
                x = conv(x).relu_()
            side_outputs.append(resample_maps(side_conv(x), rgb.shape[2:]))
        side_logits = torch.cat(side_outputs, 1)
        fused_logit = self.moduleCombine(side_logits) if self.niklaus else side_logits.mean(1, keepdim=True)
        return fused_logit, side_logits


class Hed(PublishedSpecialist[HedNetwork]):
    """HED at the input resolution. It detects all perceptual boundaries, not only occlusion boundaries."""

    cue = EDGES
    unfitted_variance = "disagreement between side outputs, plus p(1 - p)"
    parameters = 14_716_168
    licence = "Apache-2.0 (ControlNet's release)"
    source = f"huggingface.co/{HUB_REPO}"

    network_factory = HedNetwork
    penultimate_channels = len(VGG_STAGES)
    download_hint = (
        f"Download {HUB_FILENAME} or network-bsds500.pth from {source} and pass `weights={{'edges': 'FILE'}}`."
    )

    def predict(self, images: Images) -> HeadOutput:
        """Return the edge probability, (B, 1, H, W), and the side logits, (B, 5, H, W), of `images`."""
        fused_logit, side_logits = self.network(images.rgb)
        return HeadOutput(fused_logit.sigmoid(), side_logits)

    def _resolve_published_paths(self) -> list[Path]:
        return [self.weights or download_from_hub(HUB_REPO, HUB_FILENAME, self._missing_weights_hint)]

    def _load_published_weights(self, paths: list[Path]) -> None:
        (path,) = paths
        # Niklaus's loader renames the prefix "module" to "net", so checkpoints saved from that code use "net".
        checkpoint = read_checkpoint(path)
        state_dict = {re.sub("^net(?=[A-Z])", "module", str(key)): tensor for key, tensor in checkpoint.items()}
        self._build_network({"niklaus": any(key.startswith("moduleVgg") for key in state_dict)}, path)
        load_state_strictly(self.network, state_dict, path, assign=True)

    def _estimate_log_variance(self, images: Images, prediction: HeadOutput) -> Tensor:
        probability, side_logits = prediction
        # The side outputs agree on false edges in texture, so without the Bernoulli term their deviation ranks errors
        # no better than a constant.
        squared_deviation = (side_logits.sigmoid() - probability).square()
        bernoulli_variance = probability * (1 - probability)
        return compute_disagreement_log_variance(self.cue, squared_deviation + bernoulli_variance)
