import pytest
import torch
import torch._dynamo  # imported before torch.cuda is patched, since it inspects those functions on import

from thirdeye.common import device
from thirdeye.common.device import select_device
from thirdeye.common.device_transfer import get_device_transfer
from thirdeye.common.errors import ConfigurationError, ResourceError

CPU = torch.device("cpu")


@pytest.fixture
def simulate_gpus(monkeypatch, tmp_path):
    """Return a function that sets the driver's GPU count, and the capabilities of the GPUs that torch finds."""

    def simulate(driver_gpu_count, *capabilities):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(device, "DRIVER_FILES", [f"{tmp_path}/nvidia[0-9]*"])
        for index in range(driver_gpu_count):
            (tmp_path / f"nvidia{index}").touch()
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"card {index}")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "compute_120"])

    return simulate


@pytest.mark.parametrize("name", [None, "CPU", CPU])
def test_selects_cpu_without_gpu(simulate_gpus, name):
    simulate_gpus(0)
    assert select_device(name) == CPU


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:0,1", "meta"])
def test_rejects_invalid_device_name(name):
    with pytest.raises(ConfigurationError, match=name):
        select_device(name)


@pytest.mark.parametrize("name", ["cuda", "cuda:0", "mps"])
def test_absent_device_error_suggests_cpu(cli, simulate_gpus, cache, name):
    simulate_gpus(0)
    assert "--device cpu" in cli.fails("train --cache", cache, "--device", name)


def test_rejects_unusable_gpu_by_default(simulate_gpus):
    simulate_gpus(1)
    with pytest.raises(ResourceError, match="NVIDIA GPU"):
        select_device()


def test_ignores_unusable_gpu_if_declined_or_hidden(simulate_gpus, monkeypatch):
    simulate_gpus(1)
    assert select_device("cpu") == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert select_device() == CPU


def test_accepts_gpu_with_compatible_kernels(simulate_gpus):
    simulate_gpus(3, (8, 9), (9, 0), (13, 0))
    assert [select_device(name).index for name in (None, "cuda", "cuda:1", "cuda:2")] == [0, 0, 1, 2]


@pytest.mark.parametrize(("name", "expected"), [("cuda:0", "card 0"), ("cuda:1", "card 1"), ("cuda:2", "2 GPUs")])
def test_rejects_incompatible_or_missing_gpu(simulate_gpus, name, expected):
    simulate_gpus(2, (7, 0), (10, 0))
    with pytest.raises(ResourceError, match=expected):
        select_device(name)


def test_local_rank_selects_gpu(simulate_gpus, monkeypatch):
    simulate_gpus(2, (9, 0), (9, 0))
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert select_device() == select_device("cuda") == torch.device("cuda", 1)


@pytest.mark.parametrize(
    "name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_overlapping_transfers_preserve_values(name):
    transfer, downloads = get_device_transfer(torch.device(name)), []
    for index in range(20):
        staged = transfer.allocate_staging((1024, 1024), torch.float32).fill_(index)
        (uploaded,) = transfer.upload([staged])
        downloads.append(transfer.download([uploaded.cumsum(0)]))
    for index, download in enumerate(downloads):
        assert torch.equal(download()[0], (index * torch.arange(1.0, 1025))[:, None].expand(-1, 1024))
