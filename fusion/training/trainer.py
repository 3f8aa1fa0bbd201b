"""The training loop, with validation, checkpoints and exact resumption."""

import copy
import itertools
import math
import signal
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...common.device import get_spare_memory_bytes
from ...common.errors import Interrupted, RunError
from ...common.progress import create_progress_bar
from ...common.sampling import sample_evenly
from ...pipeline.cache import Batch
from ..data.device_cache import DeviceFrameCache, count_stored_bytes
from ..data.loader import iterate_eval_batches, load_batches
from ..data.training_set import TrainingSet, compute_batch_size, count_steps_per_epoch, plan_batches
from ..evaluation.metrics import STANDARD_METRICS, compute_depth_metrics
from ..model.custom_network import CustomNetwork
from ..model.network import FusionNetwork
from ..runs.run import BEST_WEIGHTS_FILE, CHECKPOINT_FILE, Run, RunRecord
from .distributed import ProcessGroup
from .losses import compute_log_error, compute_validation_metrics
from .step import TrainingStep
from .tensorboard_log import TensorBoardLog

# Intervals are in steps.
LOG_INTERVAL = 10
CHECKPOINT_INTERVAL = 200  # in addition to each validation
MIN_VALIDATION_INTERVAL = 20
SCALE_ESTIMATE_FRAME_COUNT = 32

type Callback = Callable[[str, float, int], object]  # receives a logged value's name, the value and the step


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Yield a list that collects SIGINT and SIGTERM, so that the current step can finish and be saved."""
    received_signals: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received_signals
        return
    previous_handlers = {
        number: signal.signal(number, lambda number, _: received_signals.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received_signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@torch.no_grad()
def estimate_scale_error(
    network: FusionNetwork, datasets: Sequence[TrainingSet], device: torch.device, include_relative: bool = False
) -> float:
    """Return the median log-depth error of `network`, on `device`, over a sample of training frames of `datasets`.

    Datasets without metric scale, whose error is centred, are skipped unless `include_relative` is set. The result is 0
    if all are skipped.
    """
    errors = []
    for dataset in datasets:
        if not (include_relative or dataset.reader.depth.layer.dataset_info.metric):
            continue
        records = sample_evenly(dataset.train, SCALE_ESTIMATE_FRAME_COUNT)
        for batch in iterate_eval_batches(dataset.reader, records, device, 1):
            error = compute_log_error(network(batch).log_depth, batch)
            errors.append(float(error[batch["valid"]].mean()))
    return statistics.median(errors or [0])


@np.errstate(all="ignore")  # a diverged network predicts 0 or infinity, which `_save_checkpoint` reports
def _compute_standard_metrics(log_depth: Tensor, batch: Batch) -> list[dict[str, float]]:
    """Return the evaluation metrics of `log_depth` for each frame of `batch`, at the cache's size."""
    depths = batch["depth"] * compute_log_error(log_depth, batch).exp()  # rescaled for frames without metric scale
    return [
        compute_depth_metrics(depth[valid_mask].cpu().numpy(), target[valid_mask].cpu().numpy())
        for depth, target, valid_mask in zip(depths, batch["depth"], batch["valid"], strict=True)
    ]


class Trainer:
    """Trains a network, resuming from the run's last checkpoint if there is one.

    Args:
        run: The run directory, which receives checkpoints and logs.
        record: The run's recipe and step count.
        network: The initialized network.
        datasets: The training and validation frames of each cache.
        group: The processes that share each batch.
        device: The device to train on.
        callback: Called on rank 0 with each logged value.
    """

    def __init__(
        self,
        run: Run,
        record: RunRecord,
        network: FusionNetwork,
        datasets: list[TrainingSet],
        group: ProcessGroup,
        device: torch.device,
        callback: Callback | None = None,
    ) -> None:
        self.run, self.record, self.recipe = run, record, record.recipe
        self.datasets, self.group, self.device = datasets, group, device
        self.callback = callback
        self.network = network.to(device).eval()
        self.parameters = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.has_validation_frames = any(dataset.val for dataset in datasets)
        self.is_warm_start = self.recipe.keep_start and bool(record.init)
        teacher = None
        estimate_error = partial(estimate_scale_error, network, datasets, device, self.recipe.revision == 1)
        if self.is_warm_start:
            self.initial_scale_error = estimate_error() if network.settings.camera else 0
            teacher = copy.deepcopy(network).requires_grad_(False).eval()
            teacher.log_focal += self.initial_scale_error
        elif isinstance(network, CustomNetwork) and not record.init:
            network.offset.sub_(estimate_error())
        if self.recipe.zero_init_fine_cues and not record.init:
            for cue_input in network.cue_inputs:
                if cue_input.is_fine and not cue_input.cue.prior:
                    cue_input.zero_v2_weights()
        self.training_step = TrainingStep(self.network, self.recipe, record.steps, group, device, teacher)
        self.tensorboard = TensorBoardLog(run.directory)
        self.frame_cache = DeviceFrameCache()
        self.step = 0
        self.history: dict[str, list[tuple[int, float]]] = {"loss": [], "val_abs_rel": []}
        if (run.directory / CHECKPOINT_FILE).exists():
            self._load_checkpoint()

    def fit(self) -> None:
        """Train until the run's last step.

        Raises:
            Interrupted: SIGINT or SIGTERM was received. The checkpoint has been saved.
            RunError: The weights became NaN or infinite.
        """
        first_step, last_step = self.step + 1, self.record.steps
        if self.is_warm_start and self.step == 0:
            self._begin_fine_tuning()
        self.network.train()
        # DDP averages over processes, whose shards of a batch may differ in size by one.
        sample_weight = self.group.size / compute_batch_size(self.datasets, self.recipe)
        epoch_length = count_steps_per_epoch(self.datasets, self.recipe)
        validation_interval = epoch_length * math.ceil(MIN_VALIDATION_INTERVAL / epoch_length)
        loader_plan, plan = itertools.tee(plan_batches(self.datasets, self.recipe, self.step, last_step, self.group))
        batches = load_batches(loader_plan, self.device, self.recipe.augment, self.frame_cache)
        with (
            _defer_signals() as received_signals,
            create_progress_bar("train", last_step, "step", self.step, enabled=self.group.rank == 0) as progress_bar,
        ):
            for batch, specs in zip(batches, plan, strict=True):
                if (
                    self.recipe.custom_code_names
                ):  # custom code may use the global RNG, which must be reproducible on resume
                    torch.manual_seed(hash((self.recipe.seed, self.step, self.group.rank)))
                losses = self.training_step(
                    batch, self._compute_learning_rate(), sample_weight, specs[-1].clip_index + 1
                )
                self.step += 1
                progress_bar.update()
                if self.step == first_step:
                    self._enable_frame_cache_if_possible()
                is_last_step = self.step == last_step
                if self.group.rank == 0 and (self.step % LOG_INTERVAL == 0 or is_last_step):
                    self._log_losses(losses)  # synchronizes with the device
                # Validating after the first fine-tuning step measures the gain from the scale correction alone.
                is_validation_step = (
                    is_last_step or self.step % validation_interval == 0 or (self.is_warm_start and self.step == 1)
                )
                if is_validation_step and self.has_validation_frames:
                    progress_bar.set_postfix(val_abs_rel=f"{self._validate_and_log():.4f}", refresh=False)
                stop_signal = self.group.reduce_max(max(received_signals, default=0))
                if is_validation_step or stop_signal or self.step % CHECKPOINT_INTERVAL == 0:
                    self.group.run_on_rank_0(self._save_checkpoint)
                if stop_signal and not is_last_step:
                    raise Interrupted(
                        f"Saved {self.run.directory} at step {self.step:,} of {last_step:,}. The same command resumes "
                        "it.",
                        stop_signal,
                    )

    def get_best_step(self) -> tuple[int, float | None]:
        """Return the step with the lowest validation AbsRel and that AbsRel, or the current step and None."""
        return min(self.history["val_abs_rel"], key=lambda entry: entry[1], default=(self.step, None))

    def _compute_learning_rate(self) -> float:
        """Return the current step's learning rate: linear warmup times cosine decay."""
        warmup_steps = self.recipe.warmup * self.record.steps
        cosine = (1 + math.cos(math.pi * self.step / self.record.steps)) / 2
        return self.recipe.learning_rate * cosine * min((self.step + 1) / (warmup_steps + 1), 1)

    def _enable_frame_cache_if_possible(self) -> None:
        byte_count = sum(count_stored_bytes(dataset.reader, dataset.train + dataset.val) for dataset in self.datasets)
        self.frame_cache.enabled = byte_count <= get_spare_memory_bytes(self.device)

    def _begin_fine_tuning(self) -> None:
        """Save the initial weights as the best checkpoint, then add the median log-scale error to `log_focal`."""
        if self.has_validation_frames:
            self._validate_and_log()
            self.group.run_on_rank_0(
                lambda: self.run.save_tensors(BEST_WEIGHTS_FILE, self.network.state_dict(), {"step": 0})
            )
        self.network.log_focal += self.initial_scale_error

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        """Return each metric's mean over frames at the cache's size, and recalibrate the network's uncertainty."""
        self.network.eval()
        local_metrics: list[tuple[list[float], dict[str, float]]] = []
        for dataset in self.datasets:
            records = self.group.shard(dataset.val)
            for batch in iterate_eval_batches(
                dataset.reader, records, self.device, self.recipe.batch_size, frame_cache=self.frame_cache
            ):
                output = self.network(batch)
                standard_metrics = _compute_standard_metrics(output.log_depth, batch)
                local_metrics += zip(compute_validation_metrics(output, batch).tolist(), standard_metrics, strict=True)
        self.network.train()
        errors, frame_metrics = zip(*itertools.chain.from_iterable(self.group.gather(local_metrics)), strict=True)
        abs_rels, actual_errors, predicted_errors = zip(*errors, strict=True)
        means = {key: statistics.fmean(metrics[key] for metrics in frame_metrics) for key in STANDARD_METRICS}
        self.network.calibration_factor.fill_(math.fsum(actual_errors) / max(math.fsum(predicted_errors), 1e-9))
        # Capped at 1, so that a few frames with a large scale error do not decide which checkpoint is best.
        return means | {"abs_rel": math.fsum(min(abs_rel, 1) for abs_rel in abs_rels) / len(abs_rels)}

    def _save_checkpoint(self) -> None:
        if not all(weight.isfinite().all() for weight in self.parameters.values()):
            hint = (
                "Check your code for NaN where depth is not valid, or lower"
                if self.recipe.custom_code_names
                else "Lower"
            )
            raise RunError(
                f"Training diverged before step {self.step}. {hint} the recipe's learning_rate from "
                f"{self.recipe.learning_rate:g}, and set another `run`."
            )
        # The best weights are written first: a kill in between then only repeats the steps since the last checkpoint.
        if self.get_best_step()[0] == self.step:
            self.run.save_tensors(BEST_WEIGHTS_FILE, self.network.state_dict(), {"step": self.step})
        self.tensorboard.flush()
        metadata = {"step": self.step, "history": self.history, "scaler": self.training_step.scaler.state_dict()}
        self.run.save_checkpoint(CHECKPOINT_FILE, self.network, self.training_step.get_optimizer_state, metadata)

    def _load_checkpoint(self) -> None:
        metadata = self.run.load_checkpoint(CHECKPOINT_FILE, self.network, self.training_step.get_optimizer_state)
        if metadata["scaler"]:
            self.training_step.scaler.load_state_dict(metadata["scaler"])
        self.step, self.history = metadata["step"], metadata["history"]

    def _log_values(self, values: dict[str, float]) -> None:
        if self.group.rank == 0:
            self.tensorboard.add(self.step, values)
            if self.callback:
                for name, value in values.items():
                    self.callback(name, value, self.step)

    def _log_losses(self, losses: dict[str, Tensor]) -> None:
        values = {}
        for name, loss in losses.items():
            tag = name.replace(":", ".")  # a custom loss's name contains a colon, which MLflow rejects on Windows
            values[f"loss/{tag}"] = value = float(loss)
            if name != "total":
                values[f"weighted_loss/{tag}"] = self.recipe.loss.get_term_weight(name) * value
        self.history["loss"].append((self.step, values["loss/total"]))
        self._log_values(values | {"learning_rate": self._compute_learning_rate()})

    def _validate_and_log(self) -> float:
        metrics = self._validate()
        self.history["val_abs_rel"].append((self.step, metrics["abs_rel"]))
        self._log_values({f"val/{key}": value for key, value in metrics.items()})
        return metrics["abs_rel"]
