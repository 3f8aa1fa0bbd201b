"""Replacement specialists for tests of cue swaps."""

import torch.nn.functional as F

from thirdeye import Cue, CueMap, Specialist
from thirdeye.specialists.classical.filters import ClassicalEdges


class RescaledEdges(ClassicalEdges):
    """The classical edges with other statistics: half the value, and a log-variance that is higher by 2."""

    def __call__(self, images):
        value, log_variance = super().__call__(images)
        return CueMap(value / 2, log_variance + 2)


class RgbContext(Specialist):
    cue = Cue(name="context", channels=3, low=0, high=1, stride=16)

    def __call__(self, images):
        return F.avg_pool2d(images.rgb, 16)


class BgrContext(RgbContext):
    """The same declaration, with the channels in reverse order."""

    def __call__(self, images):
        return super().__call__(images).flip(1)


class Albedo(Specialist):
    cue = Cue(name="albedo", channels=3, low=0, high=1)

    def __call__(self, images):
        return images.rgb
