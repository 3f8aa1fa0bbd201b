"""Check every GPU code path against the CPU on rendered frames, then time it. See docs/gpu.md.

python benchmarks/gpu_check.py [--device NAME] [PART]...
"""

import json
import logging
import math
import platform
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import click
import numpy as np
import torch

import thirdeye
from frames import BenchmarkData
from measure import measure_seconds
from thirdeye.common.allocator import retain_freed_memory
from thirdeye.common.device import select_device
from thirdeye.fusion.prediction.export import export_onnx
from thirdeye.fusion.prediction.export_checks import build_verification_cases
from thirdeye.fusion.runs.recipe import LARGE_DATASET_OVERRIDES
from thirdeye.fusion.training import step, trainer
from thirdeye.pipeline.cache import Cache


class Workload(NamedTuple):
    """The sizes of the checks, which also run on the CPU, and of the timings."""

    check_size: tuple[int, int]
    check_step_count: int
    timing_size: tuple[int, int]
    timing_frame_count: int  # for extraction
    timing_step_count: int  # only the second half is timed


CUDA_WORKLOAD = Workload((96, 160), 60, (352, 1216), 1000, 400)
TINY_WORKLOAD = Workload((32, 48), 30, (32, 64), 8, 20)
SCENE_OPTIONS = {"scenes": 8, "kinds": ["street"], "clip": 4, "lidar": True}  # 24 train, 4 val and 4 test frames
CURVE_TOLERANCE = 0.1  # on a CPU, half precision changes the loss curve by about 0.01
WITHOUT_CUE_DROPOUT = thirdeye.AugmentSettings(cue_dropout=0)  # its noise depends on the device's RNG


class Check(NamedTuple):
    """A relative difference from the reference, which passes if it is at most `tolerance`."""

    name: str
    difference: float
    tolerance: float


class Measurement(NamedTuple):
    """A speed or memory figure."""

    name: str
    value: float
    unit: str


class TrainingLog:
    """A `train` callback that records values and times. Reading a loss synchronizes, so times are of finished work."""

    def __init__(self) -> None:
        self.values: dict[str, list[float]] = defaultdict(list)
        self.times: dict[int, float] = {}

    def __call__(self, name: str, value: float, step: int) -> None:
        self.values[name].append(value)
        self.times.setdefault(step, time.perf_counter())

    def compare_losses(self, reference: TrainingLog) -> float:
        """Return the mean relative difference of the loss curve from that of `reference`."""
        pairs = zip(self.values["loss/total"], reference.values["loss/total"], strict=True)
        return statistics.mean(abs(actual / expected - 1) for actual, expected in pairs)

    def compute_step_seconds(self) -> float:
        """Return the mean duration of a step in the second half of training."""
        steps = sorted(self.times)
        middle_step, last_step = steps[(len(steps) - 1) // 2], steps[-1]
        return (self.times[last_step] - self.times[middle_step]) / (last_step - middle_step)


class CheckSuite:
    """Runs on `device`, with files in `directory`. Each `check_*` method is a part; shared inputs are built lazily."""

    def __init__(self, device: torch.device, directory: Path) -> None:
        self.device, self.directory = device, directory
        self.workload = CUDA_WORKLOAD if device.type == "cuda" else TINY_WORKLOAD

    def _extract_scenes(self, name: str, size: tuple[int, int], device: str | torch.device) -> str:
        path = self.directory / f"{name}.zarr"
        return thirdeye.extract("scenes", cache=path, size=size, device=device, **SCENE_OPTIONS).cache

    @cached_property
    def _check_cache(self) -> str:
        return self._extract_scenes("cpu", self.workload.check_size, "cpu")

    @cached_property
    def _timing_cache(self) -> str:
        return self._extract_scenes("large", self.workload.timing_size, self.device)

    def _train(self, name: str, cache: str = "", log: TrainingLog | None = None, **overrides: Any) -> TrainingLog:
        log = log or TrainingLog()
        options = {
            "recipe": thirdeye.Recipe(augment=WITHOUT_CUE_DROPOUT),
            "steps": self.workload.check_step_count,
            "device": self.device,
        }
        thirdeye.train(cache or self._check_cache, self.directory / name, callback=log, **options | overrides)
        return log

    @cached_property
    def _reference_logs(self) -> tuple[TrainingLog, TrainingLog]:
        """A single step and a whole training, on the CPU in float32."""
        with patch.object(step, "get_half_dtype", return_value=None):
            return self._train("cpu-1", device="cpu", steps=1), self._train("cpu", device="cpu")

    @property
    def _reference_run(self) -> Path:
        assert self._reference_logs
        return self.directory / "cpu"

    def check_extract(self) -> Iterator[Check | Measurement]:
        """Compare each default cue with the CPU's, and time the extraction of PNG files."""
        caches = self._extract_scenes("device", self.workload.check_size, self.device), self._check_cache
        actual, expected = (
            torch.utils.data.default_collate(list(thirdeye.CueDataset(path, "test"))) for path in caches
        )
        for cue in Cache.open(self._check_cache).manifest.cues:
            yield Check(f"extract: {cue}", float((actual[cue] - expected[cue]).norm() / expected[cue].norm()), 0.05)
        bench = BenchmarkData("kitti", None, self.directory, ())
        bench.source_cache = Cache.open(self._timing_cache)
        frame_count = self.workload.timing_frame_count
        root = bench.write_image_dataset(frame_count)
        options = {"size": self.workload.timing_size, "mirror": False, "depth_scale": 256, "device": self.device}
        start_time = time.perf_counter()
        thirdeye.extract("folder", root, self.directory / "timed.zarr", **options)
        yield Measurement("extract, one view", frame_count / (time.perf_counter() - start_time), "frames/s")

    def check_precisions(self) -> Iterator[Check]:
        """Compare training in each dtype that the device supports with the CPU in float32."""
        reference_step, reference_curve = self._reference_logs
        dtypes = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}
        if self.device.type == "mps":
            dtypes = {"float32": None}
        elif self.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
            del dtypes["bfloat16"]
        for name, dtype in dtypes.items():
            with patch.object(step, "get_half_dtype", return_value=dtype):
                first_step, curve = self._train(f"{name}-1", steps=1), self._train(name)
            yield Check(f"train, {name}: first loss", first_step.compare_losses(reference_step), 0.01)
            yield Check(f"train, {name}: curve", curve.compare_losses(reference_curve), CURVE_TOLERANCE)

    def check_resume(self) -> Iterator[Check]:
        """Compare a resumed training with an uninterrupted one, and fine-tuning with the CPU's."""
        last_step = self.workload.check_step_count

        class InterruptingLog(TrainingLog):
            def __call__(self, name: str, value: float, step: int) -> None:
                if step == last_step:
                    raise KeyboardInterrupt

        uninterrupted = self._train("uninterrupted")
        with suppress(KeyboardInterrupt):
            self._train("resumed", log=InterruptingLog())
        resumed = self._train("resumed")
        del uninterrupted.values["loss/total"][: -len(resumed.values["loss/total"])]
        yield Check("train, resumed: curve", resumed.compare_losses(uninterrupted), CURVE_TOLERANCE)
        options = {"init": self._reference_run, "recipe": "finetune", "steps": 20}
        actual, expected = self._train("tuned", **options), self._train("tuned-cpu", device="cpu", **options)
        yield Check("train, fine-tuning: curve", actual.compare_losses(expected), CURVE_TOLERANCE)

    def check_torchrun(self) -> Iterator[Check]:
        """Compare two processes with one, if there are two devices."""
        if self.device.type == "mps" or (self.device.type == "cuda" and torch.cuda.device_count() < 2):
            return
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        command += [f"--master-port={port}", "-m", "--", "thirdeye.cli", "train", "--json", "--steps=6"]
        command += [f"--cache={self._check_cache}", f"--run={self.directory / 'ddp'}", f"--device={self.device.type}"]
        actual = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=180).stdout)
        expected = thirdeye.train(self._check_cache, self.directory / "single", steps=6, device=self.device)
        yield Check("train, two processes: AbsRel", abs(actual["val_abs_rel"] / expected.val_abs_rel - 1), 0.1)

    def check_score(self) -> Iterator[Check]:
        """Compare the AbsRel of `evaluate` with the CPU's."""
        actual, expected = (
            thirdeye.evaluate(self._reference_run, device=str(device)).scores[0].means["abs_rel"]
            for device in (self.device, "cpu")
        )
        yield Check("eval: AbsRel", abs(actual / expected - 1), 0.01)

    def check_predict(self) -> Iterator[Check | Measurement]:
        """Compare a video's depth with the CPU's, and time one photo."""
        images = [frame["image"] for frame in thirdeye.CueDataset(self._check_cache, "test")]
        for name, run in ("a trained run", self._reference_run), ("shipped", None):
            models = [thirdeye.load(run, device) for device in (self.device, "cpu")]
            actual, expected = (np.stack([frame.depth for frame in model.video(images)]) for model in models)
            yield Check(f"predict, {name}: video depth", float(np.abs(actual / expected - 1).mean()), 0.02)
        photo = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
        durations = []
        for _ in range(self.workload.timing_step_count // 10):
            start_time = time.perf_counter()
            models[0](photo)
            durations.append(time.perf_counter() - start_time)
        yield Measurement("predict, shipped, one 480x640 photo", 1000 * statistics.median(durations), "ms")

    def check_tensorrt(self) -> Iterator[Check | Measurement]:
        """Build an engine from each kind of export, and compare its depth with the CPU's, if TensorRT is installed."""
        if self.device.type != "cuda" or not find_spec("tensorrt"):
            print("      skipped: it needs a GPU and the package tensorrt", file=sys.stderr)
            return
        from tensorrt_engine import TensorRtEngine

        size, intrinsics = (480, 640), (525, 525, 319.5, 239.5)
        lens = thirdeye.Calibration(intrinsics=intrinsics, size=size, distortion=(-0.1, 0, 0, 0))
        variants: dict[str, dict[str, Any]] = {
            "any camera": {"any_camera": True, "half": True, "uncertainty": True, "sky": True},
            "sparse depth": {"camera": lens, "sparse_depth": 500},
        }
        for name, options in variants.items():
            path = self.directory / f"{name}.onnx"
            export_onnx(path, Path("shipped-fast"), size, **options)
            model = thirdeye.load("shipped-fast", "cpu", camera=options.get("camera"), keep_bars=True)
            inputs, expected = build_verification_cases(
                model, size, None, "any_camera" in options, options.get("sparse_depth")
            )[0]
            engine = TensorRtEngine(path, self.device)
            difference = np.nanmean(np.abs(engine.run(inputs)["depth"][0] / expected.depth - 1))
            yield Check(f"TensorRT, {name}: depth", float(difference), 0.01)
            seconds = statistics.median(measure_seconds(partial(engine.run, inputs)) for _ in range(20))
            yield Measurement(f"TensorRT, shipped-fast, {name}", 1000 * seconds, "ms")

    def check_train(self) -> Iterator[Check | Measurement]:
        """Time the large-dataset recipe, with clips and cue dropout: eager, compiled, and with the frame cache."""
        recipe, step_count = thirdeye.Recipe(**LARGE_DATASET_OVERRIDES), self.workload.timing_step_count
        train = partial(self._train, cache=self._timing_cache, recipe=recipe, steps=step_count)

        def measure_throughput(name: str, log: TrainingLog) -> Measurement:
            return Measurement(f"train, {name}", recipe.batch_size / log.compute_step_seconds(), "samples/s")

        with ExitStack() as stack:
            stack.enter_context(patch.object(trainer, "MIN_VALIDATION_INTERVAL", 10**9))  # an epoch is 3 steps here
            spare_memory = stack.enter_context(patch.object(trainer, "get_spare_memory_bytes", return_value=0))
            eager = train("eager")
            yield measure_throughput("eager", eager)
            if self.device.type == "mps":
                return
            if self.device.type == "cpu":  # traces as on a GPU, but skips minutes of C++ compilation
                compile = torch.compile
                stack.enter_context(
                    patch("torch.compile", lambda function, **_: compile(function, backend="aot_eager"))
                )
            stack.enter_context(patch.object(step, "should_compile", return_value=True))
            warning = stack.enter_context(patch.object(step.log, "warning"))
            counters = torch._dynamo.utils.counters
            cold_start_time = time.perf_counter()
            train("compiling")
            warm_start_time = time.perf_counter()
            compiled = train("compiled")
            compile_seconds = (warm_start_time - cold_start_time) - (time.perf_counter() - warm_start_time)
            if warning.called:
                raise RuntimeError(warning.call_args.args[0])
            yield Check("train, compiled: curve against eager", compiled.compare_losses(eager), CURVE_TOLERANCE)
            yield Check("train, compiled: graphs other than two", abs(counters["stats"]["unique_graphs"] - 2), 0)
            yield Check("train, compiled: CUDA graphs skipped", counters["inductor"]["cudagraph_skips"], 0)
            yield Measurement("compilation", compile_seconds, "s")
            yield measure_throughput("compiled", compiled)
            spare_memory.return_value = math.inf
            cached = train("cached")
            yield Check("train, frame cache: curve against reading", cached.compare_losses(compiled), CURVE_TOLERANCE)
            yield measure_throughput("compiled, frames cached on the device", cached)
        if self.device.type == "cuda":
            yield Measurement("peak memory", torch.cuda.max_memory_allocated(self.device) / 1e9, "GB")


CHECK_NAMES = [name.removeprefix("check_") for name in vars(CheckSuite) if name.startswith("check_")]


@click.command()
@click.argument("check_names", metavar="[PART]...", nargs=-1, type=click.Choice(CHECK_NAMES))
@click.option("--device", "device_name", default="cuda", show_default=True, help="cpu and mps use a tiny workload.")
def main(check_names: tuple[str, ...], device_name: str) -> None:
    """Run each PART, or all of them. One that raises is reported, and the others still run."""
    try:
        device = select_device(device_name)
    except thirdeye.ThirdEyeError as error:
        raise click.ClickException(str(error)) from error
    retain_freed_memory()  # as the CLI does
    logging.getLogger("thirdeye").setLevel(logging.ERROR)
    start_time, results, failures = time.perf_counter(), [], []
    with tempfile.TemporaryDirectory() as directory:
        suite = CheckSuite(device, Path(directory))
        for check_name in check_names or CHECK_NAMES:
            print(f"{time.perf_counter() - start_time:4.0f} s  {check_name}", file=sys.stderr, flush=True)
            try:
                for result in getattr(suite, f"check_{check_name}")():
                    results.append(result)  # one at a time, to keep those that precede an exception
            except Exception:
                traceback.print_exc()
                failures.append(check_name)

    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device}"
    duration = time.perf_counter() - start_time
    print(f"\n{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}, {duration:.0f} s")
    checks = [result for result in results if isinstance(result, Check)]
    print(f"\n{'Against the CPU':<52}{'difference':>10}{'tolerance':>11}")
    for name, difference, tolerance in checks:
        print(f"  {name:<50}{difference:10.2g}{tolerance:11.2g}  {'ok' if difference <= tolerance else 'FAILED'}")
    print("\nSpeed, on frames of {}x{}".format(*suite.workload.timing_size))
    for name, value, unit in (result for result in results if isinstance(result, Measurement)):
        print(f"  {name:<50}{value:10.4g} {unit}")
    failures += [check.name for check in checks if not check.difference <= check.tolerance]
    if failures:
        raise click.ClickException(f"Failed: {'; '.join(failures)}.")


if __name__ == "__main__":
    main()
