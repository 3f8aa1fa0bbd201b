"""Tuning of glibc's malloc."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4


def retain_freed_memory() -> None:
    """Stop glibc from returning large freed blocks to the kernel, whose page faults cost 20% of a CPU training step.

    The setting is process-wide, so only the CLI calls this.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**30)  # also disables the dynamic mmap threshold
        if not mallopt(M_MMAP_THRESHOLD, 2**30):  # glibc 2.34 and older reject more than 32 MiB
            mallopt(M_MMAP_MAX, 0)
