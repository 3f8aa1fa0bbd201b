"""Device selection, and each device's precision, compilation and memory policy."""

import os
import re
import shutil
from glob import glob
from importlib.util import find_spec

import torch

from .errors import ConfigurationError, ResourceError, format_count

MIN_STEPS_TO_COMPILE = 10_000
MIN_TRITON_CAPABILITY = (7, 0)
# Files that the NVIDIA driver creates on Linux, Jetson, WSL and Windows.
DRIVER_FILES = "/dev/nvidia[0-9]*", "/dev/nvgpu", "/usr/lib/wsl/lib/libcuda.so.1", "C:/Windows/System32/nvcuda.dll"
_CPU_HINT = "Set `device='cpu'`."
_INSTALL_HINT = "Install a PyTorch build for this GPU and driver (pytorch.org/get-started), or set `device='cpu'`."


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Resolve a device name, without allocating memory on the device.

    Args:
        name: `cpu`, `cuda`, `cuda:N` or `mps`. None selects an NVIDIA GPU if one is present, otherwise the CPU.
            Under torchrun, `cuda` is the GPU of the local rank.

    Returns:
        The device. A CUDA device always has an index.

    Raises:
        ConfigurationError: `name` is not a device name.
        ResourceError: The device is absent, or PyTorch cannot use it.
    """
    if not name:
        name = "cuda" if torch.cuda.is_available() or _has_nvidia_gpu() else "cpu"
    normalized_name = str(name).lower()
    match = re.fullmatch(r"cpu|mps(?::0)?|cuda(?::(?P<index>[0-9]+))?", normalized_name)
    if not match:
        raise ConfigurationError(f"`device` must be cpu, cuda, cuda:N or mps, got {str(name)!r}.")
    if normalized_name.startswith("cuda"):
        return _select_cuda_device(int(match["index"] or os.environ.get("LOCAL_RANK", 0)))
    if normalized_name != "cpu" and not torch.backends.mps.is_available():
        raise ResourceError(f"`device='mps'` requires an Apple GPU, but PyTorch finds none. {_CPU_HINT}")
    return torch.device(normalized_name)


def _has_nvidia_gpu() -> bool:
    """Return whether the driver exposes a GPU that is neither hidden nor reserved for another job."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    return not is_hidden and any(os.access(path, os.R_OK) for pattern in DRIVER_FILES for path in glob(pattern))


def _select_cuda_device(index: int) -> torch.device:
    pytorch = f"PyTorch {torch.__version__}"
    if not torch.cuda.is_available():
        if not _has_nvidia_gpu():
            raise ResourceError(f"`device='cuda'` requires an NVIDIA GPU, but {pytorch} finds none. {_CPU_HINT}")
        cause = f"cannot initialize CUDA {torch.version.cuda}" if torch.version.cuda else "was built without CUDA"
        raise ResourceError(f"This machine has an NVIDIA GPU, but {pytorch} {cause}. {_INSTALL_HINT}")
    gpu_count = torch.cuda.device_count()
    if index >= gpu_count:
        raise ResourceError(
            f"cuda:{index} does not exist: PyTorch finds {format_count(gpu_count, 'GPU')}, indexed from 0. Set "
            "another `device`, or under torchrun start one process per GPU."
        )
    if not _has_kernels(*torch.cuda.get_device_capability(index)):
        raise ResourceError(f"{pytorch} has no kernels for the {torch.cuda.get_device_name(index)}. {_INSTALL_HINT}")
    return torch.device("cuda", index)


def _has_kernels(major: int, minor: int) -> bool:
    """Return whether PyTorch was built for compute capability `major`.`minor`.

    Machine code (`sm_`) runs on later GPUs of the same major version, and PTX (`compute_`) on all later GPUs.
    """
    targets = re.findall(r"(sm|compute)_([0-9]+)([0-9])", " ".join(torch.cuda.get_arch_list()))  # empty under ROCm
    return not targets or any(
        (int(target_major), int(target_minor)) <= (major, minor) and (kind == "compute" or int(target_major) == major)
        for kind, target_major, target_minor in targets
    )


def cpu_has_bfloat16() -> bool:
    """Return whether the CPU has the AVX-512 bfloat16 instructions."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def cpu_has_amx() -> bool:
    """Return whether the CPU has Intel's Advanced Matrix Extensions."""
    return bool(torch.cpu.get_capabilities().get("amx_tile"))


def get_half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the autocast dtype for training on `device`, or None if float32 is about as fast.

    bfloat16 is preferred because it needs no loss scaling. The query causes a graph break, so call this outside
    compiled code.
    """
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and cpu_has_bfloat16() else None


def autocast_to_half(device: torch.device) -> torch.autocast:
    """Return an autocast context for the dtype that `get_half_dtype` selects for `device`."""
    dtype = get_half_dtype(device)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def should_compile(device: torch.device, step_count: int) -> bool:
    """Return whether `step_count` training steps on `device` repay compilation, which needs Triton and a C compiler."""
    if device.type != "cuda" or step_count < MIN_STEPS_TO_COMPILE:
        return False
    has_toolchain = bool(find_spec("triton") and shutil.which("cc"))
    return has_toolchain and torch.cuda.get_device_capability(device) >= MIN_TRITON_CAPABILITY


def get_spare_memory_bytes(device: torch.device) -> int:
    """Return the bytes of `device` available for caching frames, or 0 if it shares host memory.

    Call this after the first training step. The result is half of the free memory after reserving four times that
    step's peak, which covers validation and a step on clips (three times as large).
    """
    if device.type != "cuda":
        return 0
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return max(free_bytes - 4 * torch.cuda.max_memory_allocated(device), 0) // 2
