"""Build the wheel, check that it contains every tracked file of the package, and run it outside the checkout."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
PACKAGE_PREFIXES = ("__init__.py", "cli.py", "py.typed", "commands/", "common/", "fusion/", "pipeline/", "specialists/")
SMOKE_TEST_COMMANDS = (
    "extract --dataset scenes --scenes 4 --size 48x64 --preset classical",
    "train --cache store/scenes.zarr --steps 2",
    "eval",
)


def build_wheel(tracked_paths: list[str], directory: Path) -> Path:
    """Build a wheel in `directory` from a copy of `tracked_paths`, so that a stale build/ cannot supply a file."""
    for path in tracked_paths:
        destination = directory / "source" / path
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / path, destination)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./source"], cwd=directory, check=True)
    (wheel,) = directory.glob("*.whl")
    return wheel


def check_contents(wheel: Path, tracked_paths: list[str]) -> None:
    """Exit with an error unless `wheel` contains exactly the package's files among `tracked_paths`."""
    actual = {path for path in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in path}
    expected = {f"thirdeye/{path}" for path in tracked_paths if path.startswith(PACKAGE_PREFIXES)}
    if difference := actual ^ expected:
        sys.exit(f"The wheel and the checkout differ in {sorted(difference)}. See `packages` in pyproject.toml.")


def run_smoke_test(wheel: Path, directory: Path) -> None:
    """Install `wheel` under `directory`, and run SMOKE_TEST_COMMANDS there."""
    target = directory / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, wheel], check=True)
    options = {"cwd": directory, "env": os.environ | {"PYTHONPATH": str(target)}, "text": True}
    origin = subprocess.check_output([sys.executable, "-c", "import thirdeye; print(thirdeye.__file__)"], **options)
    if not origin.startswith(str(target)):
        sys.exit(f"Imported {origin} instead of the wheel.")
    for command in SMOKE_TEST_COMMANDS:
        subprocess.run([target / "bin" / "thirdeye", *command.split()], check=True, **options)


def main() -> None:
    tracked_paths = subprocess.check_output(["git", "ls-files"], cwd=CHECKOUT, text=True).splitlines()
    with tempfile.TemporaryDirectory() as directory:
        wheel = build_wheel(tracked_paths, Path(directory))
        check_contents(wheel, tracked_paths)
        run_smoke_test(wheel, Path(directory))
    print("The wheel is complete, and runs outside the checkout.")


if __name__ == "__main__":
    main()
