"""The start-up time of the command line."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from measure import measure_seconds, print_heading, print_row
from prediction import render_still

PROGRAM = Path(sys.executable).with_name("thirdeye")


def measure_command_seconds(
    arguments: str, directory: str | None = None, run_count: int = 5, program: Path = PROGRAM
) -> float:
    """Return the median wall time of `run_count` runs of `program` with `arguments`, in `directory`."""
    command = [program, *arguments.split()]
    return statistics.median(
        measure_seconds(lambda: subprocess.run(command, cwd=directory, check=True, capture_output=True))
        for _ in range(run_count)
    )


def benchmark_startup() -> None:
    """Print the time of `thirdeye --help`."""
    print_heading("Start-up")
    print_row("thirdeye --help", measure_command_seconds("--help"), "s")


def benchmark_cold_start() -> None:
    """Print the time of `export`, and of `predict` on one photo with each pretrained model and its ONNX file."""
    print_heading("One photo of 480x640, in a new process")
    with tempfile.TemporaryDirectory() as directory:
        Image.fromarray(render_still("room", 0).rgb).save(Path(directory, "photo.jpg"))
        for run in "shipped", "shipped-fast":
            export_arguments = f"export --run {run} --size 480x640 --out {run}.onnx"
            print_row(f"export --run {run}", measure_command_seconds(export_arguments, directory, 1), "s")
            for model in run, f"{run}.onnx":
                print_row(
                    f"predict --run {model}",
                    measure_command_seconds(f"predict photo.jpg --out out --run {model}", directory),
                    "s",
                )
