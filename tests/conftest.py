"""Fixtures that all tests share: an isolated workspace, the CLI, and a small dataset with its cache and run."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import thirdeye
from thirdeye.cli import main

os.environ["HF_HUB_OFFLINE"] = "1"  # before the hub's client is imported; tests talk only to servers that they start
PLUGIN_DIRECTORY = Path(__file__).parent / "plugins"
WAIT_TIMEOUT_SECONDS = 120


@pytest.fixture(autouse=True)
def workspace(tmp_path, tmp_path_factory, monkeypatch):
    """Give each test its own working directory and trust store, and make the specialists in plugins/ importable."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("settings")))
    monkeypatch.syspath_prepend(PLUGIN_DIRECTORY)
    monkeypatch.setenv("PYTHONPATH", str(PLUGIN_DIRECTORY))


@pytest.fixture
def samples():
    """The directory of real frames in their datasets' formats, which the project may not redistribute."""
    if not (directory := os.environ.get("THIRDEYE_SAMPLES")):
        pytest.skip("THIRDEYE_SAMPLES does not name a directory of real samples")
    return Path(directory)


def split_arguments(arguments):
    """Return an argument vector. Strings are split at whitespace, and other values, such as paths, stay whole."""
    argv = []
    for argument in arguments:
        argv += argument.split() if isinstance(argument, str) else [str(argument)]
    return argv


class CliInvoker:
    """Runs `thirdeye` commands in this process. Arguments are converted by `split_arguments`."""

    def run(self, *arguments):
        """Return click's result, whatever the exit code."""
        return CliRunner().invoke(main, split_arguments(arguments), catch_exceptions=False)

    def __call__(self, *arguments):
        """Assert that the command succeeds, and return click's result."""
        result = self.run(*arguments)
        assert result.exit_code == 0, result.output
        return result

    def json(self, *arguments):
        """Run the command with --json, and return its parsed output."""
        return json.loads(self(*arguments, "--json").stdout)

    def fails(self, *arguments):
        """Assert that the command fails, and return its stderr. An unhandled exception propagates."""
        result = self.run(*arguments)
        assert result.exit_code != 0, result.output
        return result.stderr


@pytest.fixture
def cli():
    return CliInvoker()


@pytest.fixture
def spawn_process():
    """A function that starts a program of this environment as a subprocess. Its process group is killed at teardown."""
    processes = []

    def start_process(program, *arguments, env=None, **options):
        # A shell's background job ignores Ctrl-C, and its children would inherit that.
        options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        process = subprocess.Popen(
            [Path(sys.executable).with_name(program), *split_arguments(arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
            start_new_session=True,
            **options,
        )
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.fixture
def fork_process(workspace, tmp_path_factory):
    """Like `spawn_process`, but without the time to import torch. For programs that start no process themselves."""
    from forked_process import ForkedProcess  # `workspace` makes it importable

    processes = []

    def start_process(program, *arguments, env=None, preexec_fn=None):
        argv, environment = [program, *split_arguments(arguments)], os.environ | (env or {})
        processes.append(ForkedProcess(argv, environment, tmp_path_factory.mktemp("output"), preexec_fn))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def wait_until():
    """A function that polls `condition`, and fails on timeout or if `process` exits first."""

    def poll_condition(condition, process=None):
        deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            assert process is None or process.poll() is None or condition(), process.communicate()
            time.sleep(0.002)

    return poll_condition


def write_frame(root, name, seed, split="", size=(32, 48), depth=True):
    """Write an image whose brightness is linear in its depth, so that a network can learn it in a few steps."""
    generator = np.random.default_rng(seed)
    coarse = Image.fromarray(generator.uniform(0, 1, (3, 4)).astype(np.float32))
    field = np.asarray(coarse.resize(size[::-1], Image.Resampling.BILINEAR))
    rgb = field[..., None] * 200 + generator.integers(0, 50, (*size, 3))
    files = {f"images/{name}.png": rgb.astype(np.uint8)}
    files |= {f"depth/{name}.png": (1000 + 4000 * field).astype(np.uint16)} if depth else {}
    for path, pixels in files.items():
        (Path(root, split) / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path(root, split) / path)


@pytest.fixture(name="write_frame")
def provide_write_frame():
    return write_frame


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """A directory with the dataset and cache that the `photos` and `cache` fixtures copy."""
    directory = tmp_path_factory.mktemp("template")
    splits = ["train"] * 30 + ["val"] * 5 + ["test"] * 5
    for index, split in enumerate(splits):
        write_frame(directory / "photos", f"{index:02d}", index, split)
    thirdeye.extract(
        "folder", directory / "photos", directory / "photos.zarr", preset="classical", depth_scale=1000, focal=40
    )
    return directory


@pytest.fixture(scope="session")
def trained_run(template):
    """A run trained on the cache of `photos`. It is shared, so tests must not modify it."""
    return Path(thirdeye.train(template / "photos.zarr", template / "run", steps=60).run)


@pytest.fixture
def photos(template):
    """40 frames with depth: 00 to 29 in train, 30 to 34 in val, 35 to 39 in test. A shard holds 16."""
    return shutil.copytree(template / "photos", Path("photos"))


@pytest.fixture
def cache(template, photos):
    """The classical cache of `photos`, at its default path."""
    path = shutil.copytree(template / "photos.zarr", Path("store/photos.zarr"))
    thirdeye.extract("folder", photos)
    return path


@pytest.fixture
def read_files():
    """A function that returns the content and modification time of each file under a directory, by relative path."""
    return lambda directory: {
        str(path.relative_to(directory)): (path.read_bytes(), path.stat().st_mtime_ns)
        for path in Path(directory).rglob("*")
        if path.is_file() and path.name != "lock"
    }


@pytest.fixture
def read_arrays():
    """A function that returns every current array of a cache, with the frames sorted by id."""

    def read_cache_arrays(path):
        tree = thirdeye.open_cache(path)
        order = np.argsort(tree["id"].values)
        return {
            f"{node.path}/{name}": variable.values[order]
            for node in tree.subtree
            for name, variable in node.data_vars.items()
            if name != "slot"
        }

    return read_cache_arrays


@pytest.fixture
def read_probe_log(tmp_path, monkeypatch):
    """A function that returns the entries that `probes:Watched` has logged so far for an event."""
    path = tmp_path / "probe.log"
    path.touch()
    monkeypatch.setenv("PROBE_LOG", str(path))
    return lambda event: [
        entry for entry in map(json.loads, path.read_text().split("\n")[:-1]) if entry["event"] == event
    ]


def pytest_unconfigure():
    gc.unfreeze()  # commands that ran in this process froze the libraries, which Triton would report as leaks
