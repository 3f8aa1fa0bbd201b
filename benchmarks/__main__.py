"""Compare ThirdEye with alternatives on the default device. docs/speed.md describes the method.

python benchmarks [--samples DIR] [--run DIR] [PART]...
"""

import platform
import tempfile
from pathlib import Path

import click
import torch

import extraction
import latency
import prediction
import reading
import startup
import training
from frames import SHAPES, BenchmarkData, use_random_backbone_weights
from measure import DEVICE
from thirdeye.common.allocator import retain_freed_memory

DATASET_BENCHMARKS = {  # these run once per shape
    "reading": reading.benchmark_reading,
    "extraction": extraction.benchmark_extraction,
    "host": extraction.benchmark_host_cost,
    "training": training.benchmark_training,
}
MODEL_BENCHMARKS = {  # these use the pretrained models, so they need the backbone's real weights
    "photo": latency.benchmark_photo,
    "cold": startup.benchmark_cold_start,
    "video": prediction.benchmark_video,
    "clouds": prediction.benchmark_point_clouds,
    "bars": prediction.benchmark_letterbox,
}


@click.command()
@click.argument(
    "benchmark_names", metavar="[PART]...", nargs=-1, type=click.Choice([*DATASET_BENCHMARKS, *MODEL_BENCHMARKS])
)
@click.option(
    "--samples",
    envvar="THIRDEYE_SAMPLES",
    type=Path,
    help="Directory with kitti/ and nyu/.  [default: rendered frames]",
)
@click.option("--shape", "shapes", multiple=True, type=click.Choice(list(SHAPES)), help="Frame size.  [default: both]")
@click.option("--frames", multiple=True, type=int, default=(200, 2000), show_default=True, help="Dataset sizes.")
@click.option("--run", type=Path, help="Also measure the quantization error on this run's validation frames.")
def main(
    benchmark_names: tuple[str, ...],
    samples: Path | None,
    shapes: tuple[str, ...],
    frames: tuple[int, ...],
    run: Path | None,
) -> None:
    """Run the benchmarks. Without --samples, frames are rendered and weights are random, so nothing is downloaded."""
    retain_freed_memory()  # as `thirdeye train` does; it applies to the alternatives too
    machine = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{platform.machine()} CPU"
    print(f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    startup.benchmark_startup()
    if run:
        extraction.benchmark_quantization(run)
    benchmark_names = benchmark_names or (*DATASET_BENCHMARKS, *(MODEL_BENCHMARKS if samples else ()))
    dataset_benchmarks = [DATASET_BENCHMARKS[name] for name in benchmark_names if name in DATASET_BENCHMARKS]
    model_benchmarks = [MODEL_BENCHMARKS[name] for name in benchmark_names if name in MODEL_BENCHMARKS]
    if not samples and not model_benchmarks:
        use_random_backbone_weights()
    for shape in shapes or SHAPES:
        with tempfile.TemporaryDirectory() as directory:
            data = BenchmarkData(shape, samples, Path(directory), frames)
            for run_dataset_benchmark in dataset_benchmarks:
                run_dataset_benchmark(data)
    for run_model_benchmark in model_benchmarks:
        run_model_benchmark()


main()
