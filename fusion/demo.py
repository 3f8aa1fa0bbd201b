"""`thirdeye demo`: extract, train and eval on rendered scenes."""

from pathlib import Path

# Sized to finish quickly on two CPU cores.
SCENE_COUNT, IMAGE_SIZE, STEP_COUNT = 90, "160x160", 450


def build_demo_commands(output_directory: Path, preset: str) -> list[list[str]]:
    """Return the arguments of each command, which use `preset` and write to `output_directory`."""
    cache, run = str(output_directory / "scenes.zarr"), str(output_directory / f"run-{preset}")
    extract = f"extract --dataset scenes --scenes {SCENE_COUNT} --size {IMAGE_SIZE} --no-mirror".split()
    return [
        [*extract, "--preset", preset, "--cache", cache],
        ["train", "--cache", cache, "--run", run, "--steps", str(STEP_COUNT)],
        ["eval", "--run", run, "--baseline", "--out", str(output_directory)],
    ]
