"""Batched inference of the specialists on a worker's device, and quantization of their outputs."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...common.device_transfer import PendingDownload, get_device_transfer
from ...common.errors import PluginError, ResourceError, ThirdEyeError
from ...common.geometry.images import Intrinsics, Size
from ...common.geometry.tensors import mirror_images
from ...specialists.core.base import compute_extrema
from ...specialists.runner import LoadedSpecialist, launch_specialists, load_specialist, validate_outputs
from ..cache.layers import ArraySpec, CueLayer
from ..cache.manifest import CueVersion
from ..cache.shards import QuantizedFrame

CPU_BATCH_PIXELS = 500_000  # 4 NYU frames; larger batches are no faster on a CPU
GPU_BYTES_PER_PIXEL = 2_000  # a conservative estimate; a batch that runs out of memory is halved


class _PendingBatch(NamedTuple):
    specialists: list[LoadedSpecialist]
    download: PendingDownload  # the outputs' extrema, then each layer's value and log-variance


class InferenceEngine:
    """The loaded specialists of a worker process, shared by its threads.

    All device work runs on one thread, while the worker's other threads decode and write. A lock would also serialize
    it, but each thread that calls torch gets its own OpenMP team, and competing teams cost 10% on a CPU.

    Attributes:
        device_thread: The executor for all device work.
        stop_event: When set, inference stops at the next batch, so that an interrupt need not wait for a whole shard.
    """

    def __init__(self) -> None:
        self.device_thread = ThreadPoolExecutor(1, "thirdeye-device")
        self.stop_event = threading.Event()
        self._specialists: dict[tuple[str, torch.device], LoadedSpecialist] = {}
        self._batch_sizes: dict[tuple[Size, torch.device], int] = {}

    def get_batch_size(self, size: Size, device: torch.device) -> int:
        """Return the number of frames of `size` that `device` processes at once."""
        if (size, device) not in self._batch_sizes:
            is_cuda = device.type == "cuda"
            pixel_count = torch.cuda.mem_get_info(device)[0] // GPU_BYTES_PER_PIXEL if is_cuda else CPU_BATCH_PIXELS
            self._batch_sizes[size, device] = max(pixel_count // (size[0] * size[1]), 1)
        return self._batch_sizes[size, device]

    def get_specialist(self, version: CueVersion, size: Size, device: torch.device) -> LoadedSpecialist:
        """Return the specialist of `version` for frames of `size` on `device`, loading it once for all views.

        Raises:
            PluginError: This worker's code or weights differ from those that `version` records.
        """
        key = _get_main_fingerprint(version, size), device
        if key not in self._specialists:
            cue, name = version.cue.name, version.specialist
            with get_device_transfer(device).activate_device():
                specialist = load_specialist(cue, name, version.weights, device, version.revision, version.identity)
            if not specialist:
                raise PluginError(
                    f"The specialist {cue}={name} has different weights or code on a worker than on the client. "
                    "Install the same files on every machine, and restart the workers."
                )
            self._specialists[key] = specialist
        return self._specialists[key]

    def load_specialists(self, versions: list[CueVersion], size: Size, device: torch.device) -> None:
        """Load `versions` for frames of `size` on `device`, and release the specialists of earlier extractions."""

        def replace_specialists() -> None:
            self._batch_sizes.clear()
            required_keys = {(_get_main_fingerprint(version, size), device) for version in versions}
            for key in self._specialists.keys() - required_keys:
                del self._specialists[key]
            for version in versions:
                self.get_specialist(version, size, device)

        self.device_thread.submit(replace_specialists).result()

    def compute_cues(
        self, layers: list[CueLayer], images: Sequence[np.ndarray], intrinsics: list[Intrinsics], device: torch.device
    ) -> dict[str, list[QuantizedFrame]]:
        """Run the specialists on a shard's frames.

        Args:
            layers: The cues to compute, all of the same view.
            images: (3, H, W) uint8 each. For a stereo specialist, (6, H, W) with the right image last.
            intrinsics: Each image's intrinsics, in its pixels.
            device: The device to run on.

        Returns:
            Each frame's quantized value and log-variance, by layer fingerprint.
        """
        transfer = get_device_transfer(device)
        staged_images = transfer.allocate_staging((len(images), *images[0].shape), torch.uint8)
        staged_intrinsics = transfer.allocate_staging((len(images), 4), torch.float32)
        np.stack(images, out=staged_images.numpy())
        staged_intrinsics.numpy()[:] = intrinsics
        batches = self.device_thread.submit(self._launch_batches, layers, staged_images, staged_intrinsics, device)
        results: dict[str, list[QuantizedFrame]] = {layer.fingerprint: [] for layer in layers}
        for batch in batches.result():
            # The only device sync. It blocks this thread, so the device thread is free to start another shard.
            extrema, *maps = batch.download()
            validate_outputs(batch.specialists, extrema)
            for layer, values, log_variances in zip(layers, maps[::2], maps[1::2], strict=True):
                results[layer.fingerprint] += [
                    {"value": value, "log_variance": log_variance}
                    for value, log_variance in zip(values.numpy(), log_variances.numpy(), strict=True)
                ]
        return results

    def _launch_batches(
        self, layers: list[CueLayer], images: Tensor, intrinsics: Tensor, device: torch.device
    ) -> list[_PendingBatch]:
        size = images.shape[2], images.shape[3]
        batches, start = [], 0
        while start < len(images):
            if self.stop_event.is_set():
                raise ThirdEyeError("The extraction was interrupted.")
            stop = min(start + self.get_batch_size(size, device), len(images))
            try:
                with get_device_transfer(device).activate_device():
                    batches.append(self._launch_batch(layers, images[start:stop], intrinsics[start:stop], device))
                start = stop
            except torch.OutOfMemoryError:
                if stop - start == 1:
                    raise ResourceError(
                        f"One frame of {size[0]}x{size[1]} does not fit in the memory of {device}. Free GPU memory, or "
                        "extract into another `cache` with a smaller `size`."
                    ) from None
                self._batch_sizes[size, device] = (stop - start) // 2
        return batches

    @torch.inference_mode()  # applied on the device thread, since gradient mode is thread-local
    def _launch_batch(
        self, layers: list[CueLayer], images: Tensor, intrinsics: Tensor, device: torch.device
    ) -> _PendingBatch:
        transfer, size = get_device_transfer(device), (images.shape[2], images.shape[3])
        specialists = [self.get_specialist(layer.version, size, device) for layer in layers]
        images, intrinsics = transfer.upload([images, intrinsics])
        if layers[0].version.view == "mirror":
            images, intrinsics = mirror_images(images, intrinsics)
        right = images[:, 3:] / 255 if images.shape[1] > 3 else None
        outputs = launch_specialists(specialists, images[:, :3] / 255, intrinsics, right)
        extrema, maps = [], []
        for layer, output in zip(layers, outputs, strict=True):
            extrema.append(compute_extrema(output))
            maps.append(_quantize(output.value, layer.arrays["value"]))
            maps.append(_quantize(output.log_variance[:, 0], layer.arrays["log_variance"]))
        return _PendingBatch(specialists, transfer.download([torch.stack(extrema), *maps]))


@cache
def get_inference_engine() -> InferenceEngine:
    """Return this process's InferenceEngine."""
    return InferenceEngine()


def _get_main_fingerprint(version: CueVersion, size: Size) -> str:
    return version.model_copy(update={"view": "main"}).compute_fingerprint(size)


def _quantize(values: Tensor, array: ArraySpec) -> Tensor:
    """Encode `values` as `array` stores them. Doing so on the device cuts the download to a quarter."""
    return array.encode(values).to(getattr(torch, array.dtype)).contiguous()
