"""Time the default commands against those of another release, in alternating trials.

python benchmarks/release.py PROGRAM    the path of that release's `thirdeye`
"""

import statistics
import sys
import tempfile
from pathlib import Path

from PIL import Image

from prediction import render_still
from startup import PROGRAM, measure_command_seconds

FRAME_COUNT, STEP_COUNT = 24, 60
# Each label's arguments, and its number of trials.
COMMANDS = {
    "predict, one 480x640 photo": ("predict ../photo.jpg --out depth", 3),
    f"extract, {FRAME_COUNT} frames of 288x384": (
        f"extract --dataset scenes --kinds room --scenes {FRAME_COUNT} --clip 1 --size 288x384",
        1,
    ),
    f"train, {STEP_COUNT} steps": (f"train --cache store/scenes.zarr --steps {STEP_COUNT}", 1),
}


def main(baseline_program: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        Image.fromarray(render_still("room", 0).rgb).save(Path(directory, "photo.jpg"))
        installations = [(program, tempfile.mkdtemp(dir=directory)) for program in (baseline_program, PROGRAM)]
        for label, (arguments, trial_count) in COMMANDS.items():
            trials = [
                [
                    measure_command_seconds(arguments, subdirectory, 1, program)
                    for program, subdirectory in installations
                ]
                for _ in range(trial_count)
            ]
            baseline, current = map(statistics.median, zip(*trials, strict=True))
            print(f"{label:<32}{baseline:7.1f} s ->{current:7.1f} s {baseline / current:6.2f}x", flush=True)


main(Path(sys.argv[1]).absolute())
