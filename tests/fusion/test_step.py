"""The training step, its optimizers, and the default schedule."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from thirdeye import EDGES, NORMALS, Cue, Recipe
from thirdeye.fusion.model.network import FusionNetwork
from thirdeye.fusion.runs.recipe import load_recipe
from thirdeye.fusion.runs.run import Run
from thirdeye.fusion.training import step
from thirdeye.fusion.training.distributed import SINGLE_PROCESS
from thirdeye.fusion.training.objective import Objective
from thirdeye.fusion.training.optimizers import LAUNCH_COST, Muon
from thirdeye.specialists.core.cues import get_variance_key

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
CUES = [EDGES, NORMALS, Cue(name="context", channels=896, low=-1, high=1, stride=16)]


def make_random_batch(frame_count, device=CPU):
    def make_maps(channels, stride=1):
        return torch.rand(frame_count, channels, 32 // stride, 48 // stride, device=device)

    batch = {"image": make_maps(3), "depth": make_maps(1) + 1, "valid": make_maps(1) > 0.5, "sky": make_maps(1) > 0.9}
    for cue in CUES:
        batch |= {cue.name: make_maps(cue.channels, cue.stride), get_variance_key(cue.name): make_maps(1, cue.stride)}
    ones = torch.ones(frame_count, 4, device=device)
    return batch | {"intrinsics": 40 * ones, "metric": ones[:, 0] > 0}


def make_default_step(device=CPU):
    torch.manual_seed(0)
    with device:
        network = FusionNetwork(CUES, Recipe().model)
    return step.TrainingStep(network, Recipe(), 1, SINGLE_PROCESS, device)


@pytest.mark.parametrize("launch_cost", [0, 1e9], ids=["a stack for each shape", "one padded stack"])
def test_muon_matches_torch(monkeypatch, launch_cost):
    monkeypatch.setitem(LAUNCH_COST, "cpu", launch_cost)
    torch.manual_seed(0)
    initial_weights = [torch.randn(shape) for shape in [(16, 40), (40, 16), (16, 40), (16, 8, 3, 3), (24, 20)]]
    actual_weights, reference_weights = (
        [weight.clone() for weight in initial_weights],
        [weight.flatten(1).clone() for weight in initial_weights],
    )
    optimizers = (
        Muon(actual_weights, 0.1),
        torch.optim.Muon(reference_weights, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    )
    assert len(optimizers[0].gather_indices) == (1 if launch_cost else 3)
    for _ in range(3):
        for actual, reference in zip(actual_weights, reference_weights, strict=True):
            actual.grad = torch.randn_like(actual)
            reference.grad = actual.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()
    for initial, actual, reference in zip(initial_weights, actual_weights, reference_weights, strict=True):
        reference_update = reference.view_as(initial) - initial
        update_error = (actual - initial - reference_update).norm()
        assert update_error < 0.03 * reference_update.norm()  # torch's Muon rounds to bfloat16


def test_update_matches_torch_clipping_with_few_operators(monkeypatch):
    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            operators.append(operator)
            return operator(*arguments, **keywords or {})

    monkeypatch.setitem(LAUNCH_COST, "cpu", LAUNCH_COST["cuda"])
    training_step, operators = make_default_step(), []
    training_step(make_random_batch(1), 1e-3, 1)
    for weight in (reference_weights := copy.deepcopy(training_step.weights)) + training_step.weights:
        weight.grad = torch.ones_like(weight)
    with OperatorRecorder():
        training_step.apply_gradients(1e-3)
    assert len(operators) < 100
    assert torch.ops.aten._local_scalar_dense.default not in operators
    torch.nn.utils.clip_grad_norm_(reference_weights, 1)
    torch.testing.assert_close(
        [weight.grad for weight in training_step.weights], [weight.grad for weight in reference_weights]
    )


@pytest.mark.slow
def test_cuda_objective_compiles_to_one_graph(monkeypatch):
    """A device sync or a data-dependent branch would cause a graph break, and disable CUDA graphs."""
    # Like the real function, which queries the driver, this cannot be traced.
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", torch.compiler.disable(lambda including_emulation=True: True))
    monkeypatch.setattr("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)
    graphs = []
    with FakeTensorMode():
        objective = make_default_step(CUDA).objective
        compiled = torch.compile(objective, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        assert compiled(make_random_batch(2, CUDA), 2)["total"].shape == (1,)
    (graph,) = graphs
    tensors = [value for node in graph.graph.nodes if torch.is_tensor(value := node.meta.get("example_value"))]
    assert {tensor.device.type for tensor in tensors} == {"cuda"}
    assert torch.bfloat16 in {tensor.dtype for tensor in tensors}


@pytest.mark.parametrize("name", ["norm.weight", "v2.attention.qkv.weight"], ids=["AdamW", "Muon"])
def test_float16_overflow_skips_all_optimizers(monkeypatch, name):
    monkeypatch.setattr(step, "get_half_dtype", lambda device: torch.float16)
    training_step, batch = make_default_step(), make_random_batch(1)
    training_step.objective.half_dtype = None  # a CPU emulates it slowly, and the scaler is what is tested
    initial, scale = copy.deepcopy(training_step.weights), training_step.scaler.get_scale()
    hook = training_step.objective.network.get_parameter(name).register_hook(lambda gradient: gradient * torch.inf)
    training_step(batch, 1e-3, 1)
    assert all(map(torch.equal, training_step.weights, initial, strict=True))
    assert training_step.scaler.get_scale() == scale / 2
    hook.remove()
    training_step(batch, 1e-3, 1)
    assert all(weight.isfinite().all() for weight in training_step.weights)
    assert not all(map(torch.equal, training_step.weights, initial, strict=True))


def test_shifted_window_attention_has_no_subnormal_weights():
    training_step, attention_weights = make_default_step(), []
    softmax = training_step.objective.network.get_submodule("v3.1.blocks.1.attn.softmax")
    softmax.register_forward_hook(lambda module, inputs, output: attention_weights.append(output))
    training_step(make_random_batch(1), 0, 1)
    (weights,) = attention_weights
    assert (weights == 0).any()
    assert weights[weights > 0].min() >= torch.finfo(torch.float32).tiny


def test_compilation_failure_falls_back_to_eager(cli, cache, monkeypatch):
    def fail_compilation(*arguments):
        raise RuntimeError("Python.h: No such file or directory")

    eager = cli.json("train --steps 3 --run eager --device cpu --cache", cache)
    monkeypatch.setattr(step, "should_compile", lambda device, steps: True)
    monkeypatch.setattr(torch, "compile", lambda function, **options: fail_compilation)
    result = cli("train --steps 3 --run fallback --device cpu --json --cache", cache)
    assert result.stderr.count("Compilation failed") == 1
    assert "Python.h" in result.stderr
    assert json.loads(result.stdout)["val_abs_rel"] == eager["val_abs_rel"]


def test_out_of_memory_error_allows_retry_with_smaller_batch(cli, cache, monkeypatch):
    def forward(self, batch, frame_count):
        if len(batch["image"]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return original_forward(self, batch, frame_count)

    original_forward = Objective.forward
    monkeypatch.setattr(Objective, "forward", forward)
    assert "--batch-size" in cli.fails("train --steps 1 --run custom --cache", cache)
    cli("train --steps 1 --run custom --batch-size 2 --cache", cache)


def test_default_batch_size_scales_with_process_count():
    recipe = load_recipe(frame_count=20_803, process_count=4)
    assert (recipe.epochs, recipe.batch_size, recipe.learning_rate) == (30, 32, 2e-3)
    assert load_recipe(frame_count=716, process_count=4) == load_recipe(frame_count=716)
    Path("custom.toml").write_text("batch_size = 8")
    for overrides in {"batch_size": 8}, {"source": "custom.toml"}, {"source": Recipe(batch_size=8)}:
        assert load_recipe(frame_count=20_803, process_count=4, **overrides) == load_recipe(frame_count=20_803)


def test_resume_keeps_batch_size_across_process_counts(cli, cache, monkeypatch):
    monkeypatch.setattr("thirdeye.fusion.runs.recipe.LARGE_DATASET_MIN_FRAMES", 10)
    cli("train --steps 2 --batch-size 16 --cache", cache)
    run = Run("runs/photos")
    recipe = load_recipe(frame_count=30, process_count=2, steps=2)
    run.write_record(run.read_record().model_copy(update={"recipe": recipe, "processes": 2, "finished": False}))
    assert "runs/photos on 30 frames (cpu), resuming" in cli("train --steps 2 --device cpu --cache", cache).stderr
    assert run.read_record().recipe.batch_size == 16


def test_large_dataset_schedule_is_overridable():
    kitti = load_recipe(frame_count=20_803)
    assert (
        (kitti.epochs, kitti.batch_size) == (30, 8) != (load_recipe(frame_count=716).epochs, load_recipe().batch_size)
    )
    assert load_recipe(frame_count=20_803, epochs=2).epochs == 2
    assert load_recipe("paper", 20_803) == load_recipe("paper")


def test_zero_max_gradient_norm_disables_clipping():
    training_step = step.TrainingStep(torch.nn.Linear(2, 2), Recipe(max_gradient_norm=0), 1, SINGLE_PROCESS, CPU)
    for weight in training_step.weights:
        weight.grad = torch.full_like(weight, 100)
    training_step.apply_gradients(1e-3)
    assert all((weight.grad == 100).all() for weight in training_step.weights)
