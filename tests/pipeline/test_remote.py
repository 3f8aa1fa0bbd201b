"""An external Dask cluster, and a cache in S3. The tests start every server, on loopback."""

import json
import os
import shutil
import signal
import socket
from collections import Counter
from pathlib import Path

import boto3
import numpy as np
import pytest
from distributed import Client
from moto.server import DomainDispatcherApplication, ThreadedMotoServer

import thirdeye
from thirdeye.pipeline.cache import lock
from thirdeye.pipeline.cache.store import LOCK_KEY, Store

EXTRACT = "extract --dataset folder --root photos --preset classical --depth-scale 1000 --focal 40"
LOOPBACK = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"


@pytest.fixture
def scheduler(fork_process, wait_until):
    file = Path("scheduler.json")
    process = fork_process("dask", "scheduler --port 0 --scheduler-file", file, LOOPBACK)
    wait_until(lambda: file.exists() and file.read_text().endswith("}"), process)
    return json.loads(file.read_text())["address"]


@pytest.fixture
def start_worker(fork_process, scheduler):
    def start_worker_process(start_process=fork_process, **env):
        return start_process("dask", "worker", scheduler, "--nthreads 1 --no-nanny", LOOPBACK, env=env)

    return start_worker_process


def test_extraction_survives_worker_loss(
    cli, fork_process, wait_until, scheduler, start_worker, photos, write_frame, read_arrays, read_probe_log
):
    for index in range(40, 120):
        write_frame("photos", str(index), index, "train")
    command = f"{EXTRACT} --specialist edges=probes:Watched"
    killed_worker, surviving_worker = start_worker(PROBE_SECONDS="0.5"), start_worker(PROBE_SECONDS="0.2")
    with Client(scheduler, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=60)
        client.get_task_stream()  # starts recording
        process = fork_process("thirdeye", command, "--json --scheduler", scheduler)
        wait_until(lambda: [call["pid"] for call in read_probe_log("call")].count(killed_worker.pid) >= 2, process)
        killed_worker.send_signal(signal.SIGKILL)
        output, message = process.communicate(timeout=120)
        assert process.returncode == 0, message
        result_sizes = [entry["nbytes"] for entry in client.get_task_stream() if "nbytes" in entry]
    assert json.loads(output)["computed"]["edges"] == 120
    assert {call["pid"] for call in read_probe_log("call")} == {killed_worker.pid, surviving_worker.pid}
    assert 0 < max(result_sizes) < 10_000
    cli(command, "--cache local.zarr")
    np.testing.assert_equal(read_arrays("store/photos.zarr"), read_arrays("local.zarr"))


def test_worker_version_mismatch_fails_early(cli, spawn_process, start_worker, scheduler, photos, tmp_path):
    Path("other/thirdeye").mkdir(parents=True)
    Path("other/thirdeye/__init__.py").write_text('__version__ = "0.0.1"')
    start_worker(spawn_process, PYTHONPATH=str(tmp_path / "other"))
    assert "has ThirdEye 0.0.1" in cli.fails(EXTRACT, "--scheduler", scheduler)
    assert not Path("store/photos.zarr/zarr.json").exists()


def test_worker_without_dataset_fails_early(fork_process, wait_until, start_worker, scheduler, photos):
    process = fork_process("thirdeye", EXTRACT, "--scheduler", scheduler)
    wait_until(lambda: process.read_output()[1].count("\n") >= 2, process)
    first_line, second_line = process.read_output()[1].splitlines()[:2]
    assert f"on the workers of {scheduler}" in first_line and "Waiting for a worker" in second_line
    shutil.rmtree(photos)  # the command has listed it, and the worker will not find it
    start_worker()
    assert "cannot see the dataset" in process.communicate(timeout=120)[1]
    assert process.returncode == 1 and not Path("store/photos.zarr/zarr.json").exists()


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(name, value)
    client = boto3.client("s3")
    client.create_bucket(Bucket="depth")
    yield client
    server.stop()


def test_s3_cache_behaves_like_local_cache(cli, bucket, cache, read_arrays):
    remote = "s3://depth/caches/photos.zarr"
    cli(EXTRACT, "--cache", remote)
    np.testing.assert_equal(read_arrays(remote), read_arrays(cache))
    scores = []
    for location in remote, cache:
        cli("train --steps 2 --cache", location)
        scores.append(cli.json("eval")["abs_rel"])
    assert scores[0] == scores[1]
    bucket.delete_object(Bucket="depth", Key="caches/photos.zarr/image/value/c/1/0/0/0")
    assert "train/images/16" in cli.fails("cache verify", remote)
    assert not any(cli.json(EXTRACT, "--cache", remote)["computed"].values())
    cli("cache verify", remote)
    assert "not a ThirdEye cache" in cli.fails(EXTRACT, "--cache s3://depth/caches")
    assert "bucket" in cli.fails(EXTRACT, "--cache s3://absent/photos.zarr")


def test_s3_read_takes_one_request_per_array(cli, bucket, photos, monkeypatch):
    cli(EXTRACT, "--cache s3://depth/photos.zarr")
    dataset = thirdeye.CueDataset("s3://depth/photos.zarr")
    requests, serve = [], DomainDispatcherApplication.__call__
    monkeypatch.setattr(DomainDispatcherApplication, "__call__", lambda *call: requests.append(1) or serve(*call))
    assert dataset[3]["valid"].all() and len(requests) == 2 + 2 * 3


@pytest.mark.parametrize(
    ("region", "endpoint", "expected_region"),
    [("eu-west-1", "", None), ("eu-west-1", "http://127.0.0.1:1", "eu-west-1"), ("cn-north-1", "", "cn-north-1")],
)
def test_region_is_set_only_if_undetectable(monkeypatch, region, endpoint, expected_region):
    for name, value in {"AWS_REGION": region, "AWS_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL_S3": ""}.items():
        monkeypatch.setenv(name, value)
    assert Store("s3://depth/photos.zarr")._build_kvstore_spec().get("aws_region") == expected_region


@pytest.mark.slow
def test_extraction_retries_through_s3_outage(cli, bucket, cache, read_arrays, monkeypatch):
    """The server drops seven connections for each of two files, which takes about ten seconds."""
    serve, dropped = DomainDispatcherApplication.__call__, Counter()

    def serve_with_outage(application, request, respond):
        path = request["PATH_INFO"]
        if (
            path.endswith(("zarr/depth/value/c/0/0/0", "zarr/depth/value/done/1"))
            and dropped[path] < 7
            and dropped.total()
        ):
            dropped[path] += 1
            request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionError
        dropped["started"] |= path.endswith("sources.json") and request["REQUEST_METHOD"] == "PUT"
        return serve(application, request, respond)

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", serve_with_outage)
    cli(EXTRACT, "--cache s3://depth/photos.zarr")
    assert dropped.total() == 1 + 2 * 7
    np.testing.assert_equal(read_arrays("s3://depth/photos.zarr"), read_arrays(cache))


def test_lease_excludes_writers_until_it_expires(bucket, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2)
    store = Store("s3://depth/leased.zarr")
    with (
        lock.acquire_write_lock(store),
        pytest.raises(lock.CacheBusyError, match="leased"),
        lock.acquire_write_lock(store),
    ):
        pass
    store.write_many({LOCK_KEY: b"left by a killed process"})
    with lock.acquire_write_lock(store):
        assert store.read(LOCK_KEY) != b"left by a killed process"
    assert store.read(LOCK_KEY) is None
