"""The specialists of this folder's cache and run. Their source is part of its fingerprints."""

import torch.nn.functional as F

import thirdeye


class Colours(thirdeye.Specialist):
    cue = thirdeye.Cue(name="context", channels=3, low=0, high=1, stride=16)

    def __call__(self, images):
        return F.avg_pool2d(images.rgb, 16)


class Brightness(thirdeye.Specialist):
    cue = thirdeye.INVERSE_PRIOR

    def __call__(self, images):
        return images.rgb.mean(1, keepdim=True)
