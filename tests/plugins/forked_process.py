"""Runs a console script in a process that is forked from a server which has already imported the libraries.

A new interpreter spends most of a short command on importing torch. A forked one can still be signalled and killed.
"""

import multiprocessing
import os
import signal
import sys
from importlib.metadata import entry_points
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["distributed", "timm", "torch._dynamo", "xarray", "zarr"])


def run_console_script(argv, environment, output_paths, preexec_fn):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores Ctrl-C
    for stream, path in zip((sys.stdout, sys.stderr), output_paths, strict=True):
        os.dup2(os.open(path, os.O_WRONLY), stream.fileno())
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    if preexec_fn:
        preexec_fn()
    entry_points(group="console_scripts")[argv[0]].load()()


class ForkedProcess:
    """The subset of `subprocess.Popen` that the tests use. Its output goes to files in `output_directory`."""

    def __init__(self, argv, environment, output_directory, preexec_fn=None):
        self.output_paths = [Path(output_directory, name) for name in ("stdout", "stderr")]
        for path in self.output_paths:
            path.touch()
        self.process = CONTEXT.Process(
            target=run_console_script, args=(argv, environment, self.output_paths, preexec_fn)
        )
        self.process.start()
        self.pid = self.process.pid

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self.process.join(timeout)
        assert self.returncode is not None, "timed out"
        return self.returncode

    def read_output(self):
        """Return what has been written to stdout and to stderr so far."""
        return tuple(path.read_text() for path in self.output_paths)

    def communicate(self, timeout=None):
        self.wait(timeout)
        return self.read_output()

    def send_signal(self, signal_number):
        os.kill(self.pid, signal_number)

    def kill(self):
        self.process.kill()
