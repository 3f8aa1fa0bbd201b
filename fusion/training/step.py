"""One training step: forward pass, backward pass and update. It synchronizes with the device only in float16."""

import torch
from torch import Tensor, nn

from ...common.device import get_half_dtype, should_compile
from ...common.errors import summarize_exception
from ...common.progress import log
from ...pipeline.cache import Batch
from ..model.network import FusionNetwork
from ..runs.recipe import Recipe
from .distributed import ProcessGroup
from .objective import Objective
from .optimizers import create_optimizers


class TrainingStep:
    """Owns the objective, the optimizers and the loss scaler of a run.

    Args:
        network: The network to train, already on `device`.
        recipe: The loss and optimizer settings.
        step_count: The length of the whole run, which decides whether to compile.
        group: The processes that share each batch.
        device: The device to train on.
        teacher: For fine-tuning, a frozen copy of the initial network, used for distillation and weight decay.
    """

    def __init__(
        self,
        network: FusionNetwork,
        recipe: Recipe,
        step_count: int,
        group: ProcessGroup,
        device: torch.device,
        teacher: FusionNetwork | None = None,
    ) -> None:
        self.weights: list[Tensor] = [weight for weight in network.parameters() if weight.requires_grad]
        weight_pairs = zip(teacher.parameters(), network.parameters(), strict=True) if teacher else ()
        self.initial_weights: list[Tensor] = [initial for initial, weight in weight_pairs if weight.requires_grad]
        self.decay_to_initial = recipe.pull / recipe.learning_rate if teacher else 0  # per unit of learning rate
        self.max_gradient_norm = recipe.max_gradient_norm
        half_dtype = get_half_dtype(device)
        self.optimizers = create_optimizers(network, recipe, half_dtype)
        self.scaler = torch.amp.GradScaler(device.type, enabled=half_dtype == torch.float16)
        self.objective = Objective(network, recipe.loss, teacher, half_dtype)
        self.is_compiled = should_compile(device, step_count)
        if self.is_compiled:
            # The network launches about 1,000 small kernels, so launch overhead dominates without CUDA graphs.
            compiled_forward = torch.compile(self.objective.forward, dynamic=False, mode="reduce-overhead")
            self.objective.forward = compiled_forward  # type: ignore[method-assign]
        self.module: nn.Module = group.wrap_module(self.objective, find_unused_parameters=bool(recipe.model.network))

    def __call__(
        self, batch: Batch, learning_rate: float, sample_weight: float, clip_length: int = 1
    ) -> dict[str, Tensor]:
        """Train on one batch.

        Args:
            batch: The frames of all clips, ordered by time step.
            learning_rate: The learning rate of this step.
            sample_weight: The factor on each clip's loss.
            clip_length: The number of frames per clip.

        Returns:
            The mean of each loss term over the batch, as scalars on the device.
        """
        try:
            mean_losses = self._compute_gradients(batch, sample_weight, clip_length)
        except Exception as error:  # compilation can raise errors of PyTorch, Triton and the C compiler
            if not self.is_compiled or isinstance(error, torch.OutOfMemoryError):
                raise
            self.is_compiled = False
            del self.objective.forward  # uncovers the class's eager method
            mean_losses = self._compute_gradients(batch, sample_weight, clip_length)  # re-raises a network error
            log.warning(
                f"Compilation failed, so training continues in eager mode: {summarize_exception(error)}. Triton "
                "needs a C compiler and the Python headers (python3-dev on Debian and Ubuntu)."
            )
        self.apply_gradients(learning_rate)
        return mean_losses

    def _compute_gradients(self, batch: Batch, sample_weight: float, clip_length: int) -> dict[str, Tensor]:
        for weight in self.weights:
            weight.grad = None
        # DDP's optimizer would split the graph at each gradient bucket, to overlap a negligible all-reduce.
        with torch._dynamo.config.patch(optimize_ddp=False):
            losses = self.module(batch, clip_length)
        mean_losses = {name: loss.detach().mean() for name, loss in losses.items()}
        self.scaler.scale(losses["total"].sum() * sample_weight).backward()
        return mean_losses

    @torch.no_grad()
    def apply_gradients(self, learning_rate: float) -> None:
        """Clip the gradients, and update the weights with `learning_rate`."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        # Equivalent to `clip_grad_norm_`, which dispatches two more operators per weight.
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch.foreach.norm(gradients)))
        if self.max_gradient_norm:
            torch.foreach.mul_(gradients, (self.max_gradient_norm / (norm + 1e-6)).clamp(max=1))
        # An overflow in any gradient invalidates the step, so all optimizers skip it together.
        if not self.scaler.is_enabled() or norm.isfinite():
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate
                optimizer.step()
        self.scaler.update()
        if self.decay_to_initial:
            torch.foreach.lerp_(self.weights, self.initial_weights, self.decay_to_initial * learning_rate)

    def get_optimizer_state(self, weight: Tensor) -> dict[str, Tensor]:
        """Return the mutable optimizer state of `weight`."""
        return next(
            optimizer.state[weight]
            for optimizer in self.optimizers
            if any(weight is parameter for group in optimizer.param_groups for parameter in group["params"])
        )
