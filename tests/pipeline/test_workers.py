"""The devices and processes that `extract` runs on."""

from pathlib import Path

import numpy as np
import pytest
import torch

from thirdeye.common import device_transfer
from thirdeye.common.errors import ConfigurationError
from thirdeye.pipeline.cache import Cache
from thirdeye.pipeline.extraction import cluster
from thirdeye.pipeline.extraction.inference import InferenceEngine
from thirdeye.pipeline.extraction.workers import WorkerConfig

EXTRACT = "extract --dataset folder --root photos"
SCRIPT = """
import thirdeye

GAIN = 0.5


class Custom(thirdeye.Specialist):
    cue = thirdeye.EDGES

    def __call__(self, images):
        return GAIN * images.rgb[:, :1]


print("started")
print(thirdeye.extract("folder", "photos", specialists={"edges": "__main__:Custom"}, workers=2).computed["edges"])
"""


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    return_values = {
        "is_available": True,
        "device_count": 2,
        "get_device_capability": (9, 0),
        "get_arch_list": ["sm_90"],
    }
    for name, value in (return_values | {"get_device_name": "H100"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)


@pytest.mark.parametrize("device", [None, "cuda"])
def test_default_is_one_worker_per_gpu(two_gpus, device):
    workers = WorkerConfig.resolve(device)
    specs = cluster.build_worker_specs(workers, core_count=16)
    assert [spec["options"]["env"] for spec in specs.values()] == [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in "25"]
    assert (workers.device, workers.describe()) == ("cuda:0", "2 GPUs (H100)")


def test_explicit_device_is_used(two_gpus):
    assert WorkerConfig.resolve("cuda:1") == WorkerConfig(1, "cuda:1")
    assert WorkerConfig.resolve("cpu", 8) == WorkerConfig(8, "cpu")


@pytest.mark.parametrize(("device", "count"), [(None, 3), ("cuda:1", 2)])
def test_rejects_more_workers_than_gpus(two_gpus, device, count):
    with pytest.raises(ConfigurationError, match=f"workers={count}"):
        WorkerConfig.resolve(device, count)


@pytest.mark.parametrize("device", ["tpu", "cuda:99"])
def test_invalid_device_fails_before_writing(cli, photos, device):
    assert "--device" in cli.fails(EXTRACT, "--device", device)
    assert not Path("store").exists()


@pytest.mark.slow
def test_script_without_main_guard_runs_once(spawn_process, cache, read_arrays):
    Path("script.py").write_text(SCRIPT)
    stdout, stderr = spawn_process("python", "script.py", env={"CUDA_VISIBLE_DEVICES": ""}).communicate(timeout=200)
    assert stdout == "started\n40\n", stderr
    arrays = read_arrays(cache)
    np.testing.assert_allclose(arrays["/edges/value"], arrays["/image/value"][:, :1] / 510, atol=0.002)


def test_inference_synchronizes_once_per_batch(cli, cache, monkeypatch):
    """Reading a value of a meta tensor raises, so any other sync would fail."""
    cli(EXTRACT, "--preset none --specialist edges=probes:Bare --specialist ramp=probes:Ramp")
    opened_cache, meta_device, syncs = Cache.open(cache), torch.device("meta"), []
    layers = [storage.layer for storage in opened_cache.get_cue_layers().values()]

    def download(tensors):
        return lambda: syncs.append(1) or [torch.zeros_like(tensor, device="cpu") for tensor in tensors]

    engine = InferenceEngine()
    monkeypatch.setattr(device_transfer.get_device_transfer(meta_device), "download", download)
    monkeypatch.setattr(engine, "get_batch_size", lambda *_: 4)
    images, intrinsics = [np.zeros((3, 32, 48), np.uint8)] * 7, [opened_cache.rows[0].intrinsics] * 7
    results = engine.compute_cues(layers, images, intrinsics, meta_device)
    assert len(syncs) == 2
    assert [len(frames) for frames in results.values()] == [7, 7]


def test_unawaited_errors_are_reported_except_timeouts(monkeypatch):
    contexts = []
    with cluster.connect_cluster(WorkerConfig(device="cpu")) as client:
        loop = client.loop.asyncio_loop
        monkeypatch.setattr(loop, "default_exception_handler", contexts.append)
        for error in TimeoutError("expired"), ValueError("invalid"):
            loop.create_future().set_exception(error)
    assert [type(context["exception"]) for context in contexts] == [ValueError]
