"""A trained binocular network as the specialist of the `segments` cue."""

import math
from pathlib import Path

import torch

from ...common.errors import ConfigurationError
from ...common.geometry.tensors import resample_maps
from ..core.base import CueMap, Images, Specialist
from ..core.cues import Cue
from .network import CLASS_COUNT, load_network, read_checkpoint_metadata


class Segments(Specialist):
    """Class probabilities under identical viewing: both encoders receive the same image."""

    cue = Cue(
        name="segments",
        channels=CLASS_COUNT,
        low=0,
        high=1,
        stride=4,
        description="probability of the background, then of each of the ring's 24 objects",
    )
    variance = "that of a label drawn from the network's own probabilities"
    parameters = 10_889_955
    licence = "your own weights"
    source = "`thirdeye binocular train`"

    def _require_weights(self) -> Path:
        if not self.weights:
            raise ConfigurationError(
                "The cue 'segments' needs trained weights. Run `thirdeye binocular train`, then pass "
                "`weights={'segments': 'runs/binocular/standard.safetensors'}`."
            )
        return self.weights

    def fitted_on(self) -> list[str]:
        _, fitted_on = read_checkpoint_metadata(self._require_weights())
        return fitted_on

    def load(self, device: torch.device) -> None:
        self.network = load_network(self._require_weights(), device)

    def __call__(self, images: Images) -> CueMap:
        # Resize to the pixel count of the training images, because the network is not scale-invariant.
        scale = self.network.config.side / math.sqrt(math.prod(images.size))
        input_size = tuple(32 * max(round(length * scale / 32), 1) for length in images.size)
        left = resample_maps(images.rgb, input_size)
        right = left if images.right is None else resample_maps(images.right, input_size)
        probabilities = self.network.predict_left_logits(left, right).softmax(1)
        bernoulli_variance = (probabilities * (1 - probabilities)).mean(1, keepdim=True)
        grid_size = self.cue.grid(*images.size)
        log_variance = resample_maps(bernoulli_variance, grid_size).clamp(min=1e-5).log()
        return CueMap(resample_maps(probabilities, grid_size), log_variance)


class StereoSegments(Segments):
    """Class probabilities under standard viewing, for a dataset with a right camera."""

    stereo = True
