"""The write lock of a cache. Readers take no lock."""

import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from ...common.errors import CacheError
from ...common.progress import log
from .store import LOCK_KEY, Store

RENEW_SECONDS = 3.0
LEASE_SECONDS = 45.0  # exceeds the S3 retry window, so a writer fails before its lease can pass to another


class CacheBusyError(CacheError):
    """Another command is writing to the cache."""


def make_busy_error(store: Store) -> CacheBusyError:
    """Return the error that reports another writer of `store`."""
    return CacheBusyError(f"Another thirdeye command is writing to {store}. Wait for it to finish, then retry.")


def acquire_write_lock(store: Store) -> AbstractContextManager[None]:
    """Return a context that holds the write lock of `store`. Entering it raises CacheBusyError if the lock is held."""
    return _hold_lease(store) if store.is_remote else _hold_file_lock(store)


@contextmanager
def _hold_file_lock(store: Store) -> Iterator[None]:
    """Hold an operating-system lock, which is released when its process dies.

    If the block raises before a new cache is committed, the lock file and its new directories are removed.
    """
    path = Path(store.location, LOCK_KEY)
    new_directories = [directory for directory in path.parents if not os.path.lexists(directory)]
    with ExitStack() as stack:
        with store.translate_io_errors("lock"):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(path, blocking=False))
            except filelock.Timeout:
                raise make_busy_error(store) from None
        try:
            yield
        except BaseException:
            with suppress(OSError):  # for example, another command has since written into a new parent directory
                if new_directories and store.is_unused():
                    shutil.rmtree(path.parent)
                    for directory in new_directories[1:]:
                        directory.rmdir()
            raise


@contextmanager
def _hold_lease(store: Store) -> Iterator[None]:
    """Hold a lease in S3, which has no locks. The holder rewrites one object; it expires after LEASE_SECONDS."""
    with store.translate_io_errors("lock"):
        existing_lease = store.kvstore.read(LOCK_KEY).result()
        if existing_lease.state == "value":
            log.info(f"{store} is locked. Waiting up to {LEASE_SECONDS:.0f} s for the lease to expire.")
            deadline = time.monotonic() + LEASE_SECONDS
            while time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 3)
                if store.read(LOCK_KEY) != existing_lease.value:
                    raise make_busy_error(store)
        token = uuid.uuid4().bytes
        store.kvstore.write(LOCK_KEY, token, if_equal=existing_lease.stamp.generation).result()
        if store.read(LOCK_KEY) != token:
            raise make_busy_error(store)
    released = threading.Event()

    def renew_lease() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(ValueError):  # the holder's data writes report an outage
                store.kvstore.write(LOCK_KEY, uuid.uuid4().bytes).result()

    heartbeat = threading.Thread(target=renew_lease, daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        released.set()
        heartbeat.join()
        with suppress(ValueError):
            store.kvstore.write(LOCK_KEY, None).result()
