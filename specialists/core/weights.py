"""Downloading, hashing and loading weights. Loading is strict and executes no pickled code."""

import hashlib
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn

from ...common.errors import DataError, ResourceError, format_truncated_list, translate_errors
from .legacy_checkpoints import read_legacy_checkpoint

# Attribute name in the code -> name in stored tensor keys, which never change.
STORED_NAMES = {
    "decoder_blocks": "rises",
    "calibration_factor": "overconfidence",
    "uncertainty_weights": "doubt",
    "image_stem": "picture",
}


def to_stored_names(tensors: Mapping[str, Tensor], names: Mapping[str, str] = STORED_NAMES) -> dict[str, Tensor]:
    """Return `tensors` with each word of each key replaced according to `names`."""
    return {re.sub(r"\w+", lambda word: names.get(word[0], word[0]), key): value for key, value in tensors.items()}


def from_stored_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with stored keys converted to the attribute names in the code."""
    return to_stored_names(tensors, {stored: name for name, stored in STORED_NAMES.items()})


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, or of the names and contents of the non-hidden files below it."""
    if path.is_dir():
        entries = [
            f"{child.name}:{compute_sha256(child)}"
            for child in sorted(path.iterdir())
            if not child.name.startswith(".")
        ]
        return hashlib.sha256("\n".join(entries).encode()).hexdigest()
    return _hash_file(path, hashlib.sha256)


def compute_checksum(path: Path) -> str:
    """Return the XXH3-128 of the file at `path`."""
    return _hash_file(path, xxhash.xxh3_128)


def _hash_file(path: Path, hash_type: Callable[[], Any]) -> str:
    if path.exists() and not path.is_file():  # reading a device or pipe may never end
        raise DataError(f"{path} is neither a regular file nor a directory. Set other `weights`.")
    with translate_errors(f"Cannot read {path}", "Set its path with `weights=CUE=PATH`."), path.open("rb") as file:
        return hashlib.file_digest(file, hash_type).hexdigest()


def list_visible_files(path: Path) -> list[Path]:
    """Return the non-hidden files under `path`, which are those hashed by `compute_sha256`."""
    if not path.is_dir():
        return [path]
    return [file for child in path.iterdir() if not child.name.startswith(".") for file in list_visible_files(child)]


def download_from_hub(repo: str, filename: str, hint: str, revision: str | None = None) -> Path:
    """Return the local path of a file from the Hugging Face hub, downloading it unless it is cached.

    Args:
        repo: The repository.
        filename: The file's path in the repository.
        hint: The fix to suggest if the download fails.
        revision: The commit, or None for the main branch.

    Raises:
        ResourceError: The download failed.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached_path = try_to_load_from_cache(repo, filename, revision=revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    try:
        return Path(hf_hub_download(repo, filename, revision=revision))
    except Exception as error:  # errors of the hub client, its HTTP library and the OS
        raise ResourceError(
            f"Cannot download {filename} from huggingface.co/{repo} ({type(error).__name__}). {hint}"
        ) from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load the safetensors or `torch.save` file at `path` onto the CPU.

    Raises:
        DataError: The file is corrupt, contains pickled code, or is not a dict.
    """
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        is_zip = zipfile.is_zipfile(path)
        content = torch.load(path, map_location="cpu", weights_only=True) if is_zip else read_legacy_checkpoint(path)
    except Exception as error:  # a corrupt pickle can raise any exception
        raise DataError(
            f"{path} is not a checkpoint of plain tensors ({type(error).__name__}). It is corrupt, or contains pickled "
            "code, which ThirdEye never runs. Download it again, or save its tensors as .safetensors."
        ) from error
    if not isinstance(content, dict):
        raise DataError(f"{path} contains a {type(content).__name__}, expected a state dict.")
    return content


def read_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of the safetensors file at `path`."""
    failure, hint = f"Cannot read {path} as safetensors", "Use a file that `thirdeye specialists fit` wrote."
    with (
        translate_errors(failure, hint, (OSError, safetensors.SafetensorError)),
        safetensors.safe_open(path, "pt") as file,
    ):
        return file.metadata() or {}


def load_state_strictly(module: nn.Module, state: Mapping[str, Tensor], origin: Path, assign: bool = False) -> None:
    """Load a state dict whose keys and shapes must match exactly.

    Args:
        module: The module to fill.
        state: The tensors.
        origin: The file that `state` was read from, for the error message.
        assign: Replace the module's tensors instead of copying into them, as a module on the meta device needs.

    Raises:
        DataError: A key is missing, is unknown, or has the wrong shape.
    """
    expected = module.state_dict()
    shapes = {key: getattr(state[key], "shape", None) for key in expected if key in state}
    keys_by_problem = {
        "lacks": [key for key in expected if key not in state],
        "has unknown": [str(key) for key in state if key not in expected],
        "has the wrong shape for": [key for key, shape in shapes.items() if shape != expected[key].shape],
    }
    problems = [f"{problem} {format_truncated_list(keys, 3)}" for problem, keys in keys_by_problem.items() if keys]
    if problems:
        raise DataError(
            f"{origin} does not match {type(module).__name__}: it {'; it '.join(problems)}. Use this network's weights."
        )
    module.load_state_dict(state, assign=assign)
