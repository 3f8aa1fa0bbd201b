"""Probes of the memory carried across frames: blank frames within a sequence, and a repeated frame."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...common.sampling import sample_evenly
from ...pipeline.cache import Batch, FrameRecord, Reader
from ..data.loader import iterate_eval_batches
from ..model.network import FusionNetwork
from ..prediction.end_to_end import EndToEndNetwork
from .hooks import attach_memory_hook

WARMUP_FRAME_COUNT = 3
BLANK_FRAME_COUNT = 3  # 100 ms at 30 frames per second
CLIP_LENGTH = WARMUP_FRAME_COUNT + 1
REPEAT_COUNT = 8
MAX_SEQUENCE_COUNT = 8


@dataclass
class BlankFrameResult:
    """The effect of blank frames. Drift is the mean absolute change in log depth, about the relative depth change.

    Attributes:
        sequences: The number of clips probed.
        moving: Whether the clips are consecutive frames, as opposed to one frame repeated.
        during: The drift from the last warm-up frame to the last blank frame.
        after: The drift that the blank frames cause on the next frame.
        after_reset: The drift on that frame if the memory is reset instead.
    """

    sequences: int
    moving: bool
    during: float
    after: float
    after_reset: float


@dataclass
class RepeatedFrameResult:
    """The effect of repeated forward passes on one frame, with the memory carried.

    Attributes:
        eta: For each pass, the mean write gate of each block.
        drift: For each pass, the mean absolute change in log depth since the first.
    """

    eta: list[list[float]]
    drift: list[float]


def compute_drift(log_depth: Tensor, reference: Tensor) -> float:
    """Return the mean absolute difference of `log_depth` from `reference`."""
    return float((log_depth - reference).abs().mean())


def _find_clips(rows: Sequence[FrameRecord]) -> list[list[FrameRecord]]:
    """Return every window of `CLIP_LENGTH` consecutive frames in `rows`."""
    rows_by_key = {(row.sequence, row.position): row for row in rows if row.sequence}
    windows = ([(sequence, start + offset) for offset in range(CLIP_LENGTH)] for sequence, start in rows_by_key)
    return [[rows_by_key[key] for key in window] for window in windows if all(key in rows_by_key for key in window)]


def run_sequence(
    network: FusionNetwork, batches: Sequence[Batch], memory: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run `network` on `batches` in order, starting from `memory`, and return the final log depth and memory."""
    for batch in batches:
        output = network(batch, memory)
        memory = output.memory
    return output.log_depth, output.memory


def probe_blank_frames(
    end_to_end: EndToEndNetwork, reader: Reader, rows: Sequence[FrameRecord], device: torch.device
) -> BlankFrameResult:
    """Insert black frames into clips, and measure the drift in depth.

    Args:
        end_to_end: The network, with the specialists that compute a black frame's cues.
        reader: The reader of the cached frames.
        rows: The candidate frames. If they contain no clip, single frames are repeated instead.
        device: The device of `end_to_end`.
    """
    moving_clips, network, drifts = _find_clips(rows), end_to_end.network, []
    clips = moving_clips or [[row] * CLIP_LENGTH for row in rows]
    for clip in sample_evenly(clips, MAX_SEQUENCE_COUNT):
        *warmup_batches, next_batch = iterate_eval_batches(reader, clip, device, 1)
        blank_batch = end_to_end.compute_inputs(torch.zeros_like(next_batch["image"]), next_batch["intrinsics"])
        warmup_depth, warmup_memory = run_sequence(network, warmup_batches)
        blank_depth, blank_memory = run_sequence(network, [blank_batch] * BLANK_FRAME_COUNT, warmup_memory)
        reference_depth, _ = run_sequence(network, [next_batch], warmup_memory)
        depth_after_blanks, _ = run_sequence(network, [next_batch], blank_memory)
        depth_after_reset, _ = run_sequence(network, [next_batch])
        drifts.append(
            [
                compute_drift(blank_depth, warmup_depth),
                compute_drift(depth_after_blanks, reference_depth),
                compute_drift(depth_after_reset, reference_depth),
            ]
        )
    return BlankFrameResult(len(drifts), bool(moving_clips), *np.mean(drifts, 0).tolist())


def probe_repeated_frame(
    network: FusionNetwork, reader: Reader, rows: Sequence[FrameRecord], device: torch.device
) -> RepeatedFrameResult:
    """Run `network` on `device` repeatedly on a sample of `rows` from `reader`, and record its gates and drift."""
    write_gates: list[Tensor] = []
    (batch,) = iterate_eval_batches(reader, sample_evenly(rows, MAX_SEQUENCE_COUNT), device, MAX_SEQUENCE_COUNT)
    memory, log_depths = None, []
    with attach_memory_hook(network, "write_gate", lambda eta: write_gates.append(eta.mean())):
        for _ in range(REPEAT_COUNT):
            log_depth, memory = run_sequence(network, [batch], memory)
            log_depths.append(log_depth)
    return RepeatedFrameResult(
        eta=torch.stack(write_gates).view(REPEAT_COUNT, -1).tolist(),
        drift=[compute_drift(log_depth, log_depths[0]) for log_depth in log_depths],
    )
