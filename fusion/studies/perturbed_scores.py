"""Scores a run under perturbations, and records how its memory responds to each."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..evaluation.benchmark import Benchmark
from ..evaluation.predictors import RunPredictor
from ..evaluation.scores import Score
from .hooks import attach_memory_hook, compute_mean_entropy
from .perturbations import Perturbation
from .statistics import apply_holm_correction, run_paired_t_test

INTACT_PROBE = "intact"  # probe names are keys of probe.json


def summarize_slot_changes(memories: Tensor, reference: Tensor) -> dict[str, float]:
    """Compare each frame's final `memories`, (N, S, D), with `reference`.

    Returns:
        "slot_change", the mean relative L2 change of a slot; "top_slot", the index of the slot that changes most; and
        "top_slot_ratio", its change over the mean, which is 1 if all slots change equally.
    """
    changes = ((memories - reference).norm(dim=2) / reference.norm(dim=2)).mean(0)
    if not (mean_change := float(changes.mean())):
        return {"slot_change": 0.0}
    top_slot_ratio = float(changes.max()) / mean_change
    return {"slot_change": mean_change, "top_slot": int(changes.argmax()), "top_slot_ratio": top_slot_ratio}


class PerturbedScores:
    """Collects the scores of perturbations of `intact` on `benchmark`. The unperturbed run is scored first.

    Attributes:
        intact_score: The score of the unperturbed run.
    """

    def __init__(self, benchmark: Benchmark, intact: RunPredictor) -> None:
        self.benchmark, self.intact = benchmark, intact
        self._results: dict[str, dict[str, float]] = {}
        self._frame_errors: dict[str, np.ndarray] = {}
        self._intact_memories: Tensor | None = None
        self.intact_score = self.score_predictor(INTACT_PROBE, intact)

    def score_perturbation(self, name: str, perturb: Perturbation) -> None:
        """Score the run with `perturb` applied to each input batch, as the probe `name`."""
        self.score_predictor(name, replace(self.intact, perturb=perturb))

    def score_predictor(
        self, name: str, predictor: RunPredictor, context: AbstractContextManager[None] | None = None
    ) -> Score:
        """Score `predictor` within `context`, as the probe `name`."""
        entropies: list[float] = []
        write_gates: list[float] = []
        memories: list[Tensor] = []
        network = predictor.network
        with (
            context or nullcontext(),
            attach_memory_hook(network, "read", lambda weights: entropies.extend(map(compute_mean_entropy, weights))),
            attach_memory_hook(network, "write_gate", lambda eta: write_gates.extend(eta.flatten().tolist())),
            network.register_forward_hook(lambda _module, _inputs, output: memories.append(output.memory.cpu())),
        ):
            (score,) = self.benchmark.score(predictor)
        self._frame_errors[name] = np.array(score.get_metric_values("abs_rel"))
        result = self._results[name] = {key: score.means[key] for key in ("abs_rel", "delta1", "silog")}
        if entropies:
            result |= {"slot_entropy": float(np.mean(entropies)), "write_gate": float(np.mean(write_gates))}
            if self._intact_memories is None:
                self._intact_memories = torch.cat(memories)
            else:
                result |= summarize_slot_changes(torch.cat(memories), self._intact_memories)
        return score

    def summarize_results(self) -> dict[str, dict[str, float]]:
        """Return each probe's values by name, with its change in AbsRel and the Holm-corrected p-value."""
        tests = {
            name: run_paired_t_test(errors, self._frame_errors[INTACT_PROBE])
            for name, errors in self._frame_errors.items()
            if name != INTACT_PROBE
        }
        p_values = apply_holm_correction([test.p for test in tests.values()]) if tests else []
        return self._results | {
            name: self._results[name] | {"abs_rel_change": test.difference, "abs_rel_p": p_value}
            for (name, test), p_value in zip(tests.items(), p_values, strict=True)
        }
