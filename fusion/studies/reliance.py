"""How far a network's reliance shifts to its other cues where the edge map is masked (§7.6)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...common.geometry.tensors import resample_maps
from ...pipeline.cache import Batch, FrameRecord
from ...specialists.core.cues import EDGES
from ..data.loader import iterate_eval_batches
from ..evaluation.predictors import BATCH_SIZE, RunPredictor
from ..model.network import FusionNetwork
from .perturbations import draw_quarter_masks
from .statistics import apply_holm_correction, run_paired_t_test


@dataclass
class CueReliance:
    """The reliance on one cue: the mean absolute change in log depth, within the mask, when that cue is zeroed.

    Attributes:
        intact: The reliance with the complete edge map.
        masked: The reliance with the edge map masked.
        intact_fraction: `intact` as a fraction of its sum over the cues.
        masked_fraction: `masked` as a fraction of its sum over the cues.
        p: The p-value of `masked` against `intact`, paired over frames, with Holm's correction across the cues.
    """

    intact: float
    masked: float
    intact_fraction: float
    masked_fraction: float
    p: float


def _compute_reliance(network: FusionNetwork, batch: Batch, cues: Sequence[str], masks: Tensor) -> Tensor:
    """Return the reliance of each frame of `batch` on each of `cues` within `masks`, (B, len(cues))."""
    log_depth = network(batch).log_depth
    weights = resample_maps(masks.float(), log_depth.shape[2:])
    changes = [network(batch | {cue: torch.zeros_like(batch[cue])}).log_depth - log_depth for cue in cues]
    return (torch.cat(changes, 1).abs() * weights).sum((2, 3)) / weights.sum((2, 3))


def probe_reliance(predictor: RunPredictor, rows: Sequence[FrameRecord]) -> dict[str, CueReliance]:
    """Return the reliance of the network of `predictor` on each of its cues, over the frames `rows`."""
    network, cues, generator = predictor.network, list(predictor.fingerprints), torch.Generator().manual_seed(0)
    intact_batches, masked_batches = [], []
    for batch in iterate_eval_batches(predictor.reader, rows, predictor.device, BATCH_SIZE):
        masks = draw_quarter_masks(batch[EDGES.name], generator)
        masked_batch = batch | {EDGES.name: batch[EDGES.name].masked_fill(masks, 0)}
        intact_batches.append(_compute_reliance(network, batch, cues, masks))
        masked_batches.append(_compute_reliance(network, masked_batch, cues, masks))
    intact: np.ndarray = torch.cat(intact_batches).T.double().cpu().numpy()  # (cues, frames)
    masked: np.ndarray = torch.cat(masked_batches).T.double().cpu().numpy()
    p_values = apply_holm_correction([run_paired_t_test(*pair).p for pair in zip(masked, intact, strict=True)])
    return {
        cue: CueReliance(
            intact=float(intact_values.mean()),
            masked=float(masked_values.mean()),
            intact_fraction=float(intact_values.sum() / (intact.sum() or 1)),
            masked_fraction=float(masked_values.sum() / (masked.sum() or 1)),
            p=p_value,
        )
        for cue, intact_values, masked_values, p_value in zip(cues, intact, masked, p_values, strict=True)
    }
