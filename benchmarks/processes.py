"""Measures a command in a new process."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def measure_command(size_label: str, step_label: str, command: str, directory: str) -> dict:
    """Run a command, and print its wall time, CPU time and peak resident memory.

    With one worker a command is one process, so its resource usage is complete.

    Args:
        size_label: The dataset's label in the printed row.
        step_label: The command's label in the printed row.
        command: The arguments of `thirdeye`.
        directory: The working directory.

    Returns:
        The command's --json output.
    """
    start_time = time.perf_counter()
    program = Path(sys.executable).with_name("thirdeye")
    process = subprocess.Popen([program, *command.split(), "--json"], cwd=directory, stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(f"`thirdeye {command}` failed.")
    durations = f"{time.perf_counter() - start_time:7.1f} s {usage.ru_utime + usage.ru_stime:7.1f} CPU s"
    print(f"{size_label:>14}  {step_label:<24}{durations} {usage.ru_maxrss / 1024:7.0f} MB", flush=True)
    return json.loads(output)
