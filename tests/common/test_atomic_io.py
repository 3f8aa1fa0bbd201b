"""Atomic writes and the output ledger under concurrent writers and a full disk."""

import errno
import os
import pickle
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from thirdeye.common.atomic_io import (
    LEDGER,
    find_generated_files,
    read_generated_file,
    require_replaceable,
    write_atomically,
    write_output,
)
from thirdeye.common.errors import DataError, DiskFullError, OutputError, translate_disk_full_errors, translate_errors


@contextmanager
def limit_file_size(max_bytes):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def test_output_is_recognized_after_copy_until_edited():
    write_output(Path('a/é "\n.npy'), b"first")
    write_output(Path("a/b"), b"second")
    shutil.copytree("a", "copy", copy_function=shutil.copyfile)
    Path("copy/b").write_bytes(b"edited")
    Path("copy/c").write_bytes(b"first")
    assert find_generated_files(Path("copy").iterdir()) == {Path('copy/é "\n.npy')}
    assert (read_generated_file(Path("a/b")), read_generated_file(Path("copy/b"))) == (b"second", None)
    with pytest.raises(OutputError, match="copy/b"):
        require_replaceable([Path("copy/b")])


def test_concurrent_writers_of_one_path_leave_complete_recorded_files():
    path = Path("out/shared")

    def write_repeatedly(writer_index):
        for iteration in range(10):
            require_replaceable([path])
            write_output(path, bytes([10 * writer_index + iteration]) * 50_000)
            content = read_generated_file(path)
            assert content == content[:1] * 50_000

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_repeatedly, range(4)))
    assert sorted(os.listdir("out")) == [LEDGER, "shared"]
    assert len(Path("out", LEDGER).read_text().splitlines()) == 40


def test_temporary_file_of_killed_writer_is_reused():
    Path(".a.partial").write_bytes(b"longer than the new content")
    write_atomically(Path("a"), b"new")
    assert os.listdir() == ["a"] and Path("a").read_bytes() == b"new"


def test_full_disk_keeps_previous_file():
    write_output(Path("a"), b"previous")
    with pytest.raises(DiskFullError) as raised, limit_file_size(100):
        write_output(Path("a"), bytes(1000))
    assert pickle.loads(pickle.dumps(raised.value)).path == "a"
    assert read_generated_file(Path("a")) == b"previous" and sorted(os.listdir()) == [LEDGER, "a"]


def test_full_disk_does_not_truncate_ledger_line():
    write_output(Path("a"), b"1")
    original_ledger = Path(LEDGER).read_bytes()
    with pytest.raises(DiskFullError), limit_file_size(len(original_ledger) + 5):
        write_output(Path("b"), b"2")
    assert Path(LEDGER).read_bytes() == original_ledger and not Path("b").exists()


def test_truncated_ledger_line_does_not_corrupt_next_line():
    Path(LEDGER).write_text('0123456789abcdef "trunc')
    write_output(Path("a"), b"1")
    assert find_generated_files([Path("a")]) == {Path("a")}


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),
        ValueError("RESOURCE_EXHAUSTED: write failed [OS error 28: ENOSPC No space left on device]"),
        RuntimeError("database or disk is full"),
    ],
)
def test_full_disk_is_not_attributed_to_input(error):
    with (
        pytest.raises(DiskFullError) as raised,
        translate_disk_full_errors("store/walk.frames"),
        translate_errors("Cannot read walk.bag", "Record it again.", Exception),
    ):
        raise error
    assert raised.value.path == "store/walk.frames" and "walk.bag" not in str(raised.value)


def test_input_named_like_full_disk_error_is_data_error():
    with pytest.raises(DataError), translate_errors("Cannot read the input", ""):
        Path("No space left on device").read_bytes()
