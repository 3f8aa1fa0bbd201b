"""Instrumented specialists for tests of extraction. They are selected as `probes:Class`."""

import json
import os
import time

import torch

from thirdeye import EDGES, LAYOUT, Cue, CueMap, Specialist


def log_event(**event):
    if path := os.environ.get("PROBE_LOG"):
        with open(path, "a") as file:
            file.write(json.dumps(event | {"pid": os.getpid()}) + "\n")


class Watched(Specialist):
    """Returns the red channel times the gain in its weights file after PROBE_SECONDS, and logs each load and call."""

    cue = EDGES
    active_call_count = 0

    def load(self, device):
        self.gain = float(self.weights.read_text()) if self.weights else 1.0
        log_event(event="load")

    def __call__(self, images):
        Watched.active_call_count += 1
        log_event(event="call", frames=len(images.rgb), grad=torch.is_grad_enabled(), busy=Watched.active_call_count)
        time.sleep(float(os.environ.get("PROBE_SECONDS", 0)))
        Watched.active_call_count -= 1
        red = images.rgb[:, :1] * self.gain
        return CueMap(red, -5 * red)


class Faulty(Specialist):
    """Returns the invalid output, or raises the exception, that PROBE_FAULT selects."""

    cue = EDGES

    def __call__(self, images):
        red = images.rgb[:, :1]
        return {
            "shape": lambda: (red[..., 1:], red),
            "range": lambda: (red * 255, red),
            "nan": lambda: (red, red * torch.nan),
            "list": lambda: [red, red],
            "flat": lambda: red[:, 0],
            "crash": lambda: 1 / 0,
        }[os.environ["PROBE_FAULT"]]()


class Bare(Specialist):
    """Returns the red channel, without a variance."""

    cue = EDGES

    def __call__(self, images):
        return images.rgb[:, :1]


class Ramp(Specialist):
    """Returns the red channel plus a horizontal ramp. Like a position embedding, the ramp is not flip-equivariant."""

    cue = Cue(name="ramp", channels=1, low=0, high=2, mirror_view=True)

    def __call__(self, images):
        value = images.rgb[:, :1] + torch.linspace(0, 1, images.size[1], device=images.rgb.device)
        return CueMap(value, value - 4)


class Hungry(Watched):
    """Raises an out-of-memory error for a batch of more than PROBE_FRAMES frames."""

    def __call__(self, images):
        if len(images.rgb) > int(os.environ["PROBE_FRAMES"]):
            log_event(event="refusal")
            raise torch.OutOfMemoryError
        return super().__call__(images)


class Colours(Specialist):
    """Returns the mean color of each cell as the context."""

    cue = Cue(name="context", channels=3, low=0, high=1, stride=16)

    def __call__(self, images):
        return torch.nn.functional.avg_pool2d(images.rgb, 16)


class BlueIsSky(Specialist):
    """Returns a layout whose sky probability is the blue channel."""

    cue = LAYOUT

    def __call__(self, images):
        blue = torch.nn.functional.avg_pool2d(images.rgb[:, 2:], LAYOUT.stride)
        return CueMap(torch.cat([0 * blue, blue, 0 * blue], 1), 0 * blue - 3)
