"""Loads batches from a cache. Threads read uncropped, undecoded frames; the device crops, mirrors and decodes."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import torch

from ...common.device_transfer import get_device_transfer
from ...pipeline.cache import Batch, FrameRecord, Reader
from ..runs.recipe import AugmentSettings
from .augment import (
    SampleSpec,
    apply_channel_gains,
    apply_cue_corruption,
    apply_cue_dropout,
    compute_channel_gains,
    crop_and_flip,
)
from .device_cache import DeviceFrameCache

GPU_READ_THREADS = 8  # reading one step's frames from a compact KITTI cache takes one core 60 ms


def _upload_batch(batch: Batch, device: torch.device) -> Batch:
    return dict(zip(batch, get_device_transfer(device).upload(batch.values()), strict=True))


def prefetch_frames(
    plan: Iterable[Sequence[SampleSpec]], device: torch.device, frame_cache: DeviceFrameCache | None = None
) -> Iterator[tuple[Sequence[SampleSpec], Batch]]:
    """Read the frames of upcoming batches in background threads.

    Args:
        plan: The samples of each batch, which share a reader.
        device: The device to which the frames will be uploaded.
        frame_cache: Frames that are already on `device`.

    Yields:
        Each entry of `plan` with its uncropped, undecoded host tensors, or with {} if `frame_cache` holds them all.
    """
    thread_count = 1 if device.type == "cpu" else GPU_READ_THREADS
    transfer = get_device_transfer(device)

    def submit_read(specs: Sequence[SampleSpec]) -> tuple[Sequence[SampleSpec], Batch, Future | None]:
        if frame_cache and frame_cache.has_frames(specs):
            return specs, {}, None
        reader = specs[0].reader
        # Allocated on this thread: glibc unmaps a worker thread's large blocks on free, regardless of mallopt.
        staging = {
            key: transfer.allocate_staging((len(specs), *field.shape), getattr(torch, field.dtype))
            for key, field in reader.fields.items()
        }
        rows, mirror = [spec.row for spec in specs], [spec.mirror for spec in specs]
        buffers = {key: tensor.numpy() for key, tensor in staging.items()}
        return specs, staging, pool.submit(reader.read, rows, mirror, buffers)

    with ThreadPoolExecutor(thread_count) as pool:
        submissions = map(submit_read, plan)
        pending = deque(islice(submissions, 2 * thread_count))
        while pending:
            specs, staging, future = pending.popleft()
            pending.extend(islice(submissions, 1))
            if future:
                future.result()
            yield specs, staging


def load_batches(
    plan: Iterable[Sequence[SampleSpec]],
    device: torch.device,
    settings: AugmentSettings | None = None,
    frame_cache: DeviceFrameCache | None = None,
) -> Iterator[Batch]:
    """Read, augment and decode batches.

    Args:
        plan: The samples of each batch, which share a reader.
        device: The device of the batches.
        settings: The augmentation settings, or None for no brightness jitter.
        frame_cache: Supplies the frames that it holds, and receives the others.

    Yields:
        A batch for each entry of `plan`, with the keys that `Reader.decode` returns.

    Raises:
        CacheError: A frame is damaged, or has changed since the cache was opened.
    """
    for specs, quantized in prefetch_frames(plan, device, frame_cache):
        reader = specs[0].reader
        quantized = _upload_batch(quantized, device)
        if frame_cache and quantized:
            frame_cache.add_frames(specs, quantized)
        uncropped = frame_cache.get_frames(specs) if frame_cache and not quantized else quantized
        intrinsics = torch.tensor([spec.intrinsics for spec in specs])
        parameters = _upload_batch(compute_channel_gains(specs, settings) | {"intrinsics": intrinsics}, device)
        crops = {key: crop_and_flip(reader.fields[key], frames, specs) for key, frames in uncropped.items()}
        batch = reader.decode(crops | {"intrinsics": parameters.pop("intrinsics")})
        apply_channel_gains(batch, parameters, reader.fields.values())
        for index, spec in enumerate(specs):
            apply_cue_dropout(batch, index, spec)
        apply_cue_corruption(batch, specs, keep_clean_layout=bool(settings and settings.cue_corruption))
        yield batch


def iterate_eval_batches(
    reader: Reader,
    rows: Sequence[FrameRecord],
    device: torch.device,
    batch_size: int,
    noisy_cues: Sequence[str] = (),
    frame_cache: DeviceFrameCache | None = None,
) -> Iterator[Batch]:
    """Load frames in order, without augmentation.

    Args:
        reader: The reader of their cache.
        rows: The frames.
        device: The device of the batches.
        batch_size: The number of frames in every batch but the last.
        noisy_cues: The cues to replace by uniform noise over their full range.
        frame_cache: Supplies the frames that it holds, and receives the others.

    Returns:
        An iterator over the decoded batches.
    """
    specs = [SampleSpec(reader, row, noise=tuple((name, 1) for name in noisy_cues)) for row in rows]
    plan = (specs[start : start + batch_size] for start in range(0, len(specs), batch_size))
    return load_batches(plan, device, None, frame_cache)
