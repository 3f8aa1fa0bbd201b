"""Time and peak memory of each command, and the time of its Python call, on a short and a long rendered recording.

python benchmarks/commands.py [FRAMES]...    30 and 300 frames by default
"""

import logging
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import thirdeye
from processes import measure_command
from recordings import INTRINSICS, SCAN_TOPIC, STEREO_BASELINE, write_recordings

RUN, STEP_COUNT = "shipped-fast", 20
CACHE, TRAINED_RUN = "store/walk.zarr", "runs/walk"
FINETUNE_OPTIONS = f"--init {RUN} --steps {STEP_COUNT} --no-refit --no-adapt"
FINETUNE_KEYWORDS = {"init": RUN, "steps": STEP_COUNT, "refit": False, "adapt": False}
CAMERA_OPTION = f"--intrinsics {','.join(map(str, INTRINSICS))}"


class Case(NamedTuple):
    """The `arguments` of `thirdeye`, and the equivalent Python `call` if there is one."""

    label: str
    arguments: str
    call: Callable[[], object] | None = None


def predict_directory() -> None:
    """Save the depth of each left image, as `predict` does."""
    paths = sorted(Path("../rig/left").iterdir())
    for path, prediction in zip(paths, thirdeye.load(RUN).predict_all(paths), strict=True):
        prediction.save(f"{path.stem}.npy")


# Each case runs in a subdirectory of the recordings' directory, and may read the outputs of earlier ones.
CASES = [
    Case(
        "finetune, bag",
        f"finetune ../walk.bag {FINETUNE_OPTIONS}",
        lambda: thirdeye.finetune("../walk.bag", **FINETUNE_KEYWORDS),
    ),
    Case(
        "finetune, stereo",
        f"finetune ../rig --stereo-baseline {STEREO_BASELINE} {CAMERA_OPTION} {FINETUNE_OPTIONS}",
        lambda: thirdeye.finetune(
            "../rig", stereo_baseline=STEREO_BASELINE, intrinsics=INTRINSICS, **FINETUNE_KEYWORDS
        ),
    ),
    Case(
        "finetune, video",
        f"finetune ../drive.mp4 --poses ../drive.txt {CAMERA_OPTION} {FINETUNE_OPTIONS}",
        lambda: thirdeye.finetune("../drive.mp4", poses="../drive.txt", intrinsics=INTRINSICS, **FINETUNE_KEYWORDS),
    ),
    Case(
        "specialists adapt",
        f"specialists adapt --cache {CACHE} --init {RUN} --steps {STEP_COUNT // 2}",
        lambda: thirdeye.adapt(CACHE, RUN, steps=STEP_COUNT // 2),
    ),
    Case("predict, images", f"predict ../rig/left --run {RUN} --format npy --out depth", predict_directory),
    Case(
        "predict, bag and lidar", f"predict ../walk.bag --run {RUN} --sparse-depth {SCAN_TOPIC} --format bag --out bag"
    ),
    Case("eval", f"eval --run {TRAINED_RUN} --out report", lambda: thirdeye.evaluate(TRAINED_RUN, out="report")),
    Case("compare", f"compare {TRAINED_RUN} {RUN}", lambda: thirdeye.compare([TRAINED_RUN, RUN])),
    Case("export", f"export --run {TRAINED_RUN}"),
    Case(
        "sweep of two runs",
        f"ablate --cache {CACHE} --set model.bins=32,64 --steps {STEP_COUNT // 2}",
        lambda: thirdeye.ablate(CACHE, sweep={"model.bins": [32, 64]}, steps=STEP_COUNT // 2),
    ),
]


def measure_calls(size_label: str, directory: Path) -> None:
    """Print the time of each Python call in `directory`, without that of importing ThirdEye and its libraries."""
    logging.disable(logging.WARNING)
    for name in thirdeye.__all__:
        getattr(thirdeye, name)
    with chdir(directory):
        for label, _, call in CASES:
            if call:
                start_time = time.perf_counter()
                call()
                print(f"{size_label:>14}  {label:<24}{time.perf_counter() - start_time:7.1f} s in Python", flush=True)


def run_in_new_process(function: Callable[..., None], *arguments: object) -> None:
    """Call `function` with `arguments` elsewhere, since a command's peak memory includes that of its parent."""
    with ProcessPoolExecutor(1) as executor:
        executor.submit(function, *arguments).result()


def benchmark_commands(frame_count: int) -> None:
    """Measure every case on recordings of `frame_count` frames."""
    size_label = f"{frame_count:,} frames"
    with tempfile.TemporaryDirectory() as directory:
        run_in_new_process(write_recordings, Path(directory), frame_count)
        cli_directory, python_directory = Path(directory, "cli"), Path(directory, "python")
        cli_directory.mkdir()
        python_directory.mkdir()
        for case in CASES:
            measure_command(size_label, case.label, case.arguments, str(cli_directory))
        run_in_new_process(measure_calls, size_label, python_directory)


if __name__ == "__main__":
    for frame_count in map(int, sys.argv[1:] or [30, 300]):
        benchmark_commands(frame_count)
