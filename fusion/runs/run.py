"""A run directory: its record, weights and checkpoints. Nothing in it is pickled."""

import json
import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import filelock
import safetensors
import safetensors.torch
import torch
from pydantic import model_validator
from torch import Tensor, nn

from ...common.atomic_io import hash_file, resolve_path, write_atomically
from ...common.errors import ConfigurationError, RunError, ThirdEyeError, summarize_exception, translate_errors
from ...common.geometry.images import Size
from ...common.hashing import compute_digest
from ...common.strict_model import StrictModel
from ...pipeline.cache import Cache, CueVersion, DatasetInfo, PathComponent, compute_checksum
from ...specialists.core.weights import from_stored_names, load_state_strictly, to_stored_names
from ..model.custom_network import CustomNetwork
from ..model.network import FusionNetwork
from .input_geometry import TrainingCamera
from .network_snapshot import load_network_class
from .output_checks import is_writable_directory
from .recipe import StoredRecipe

# Format 3 lacks `environments` and some recipe settings. Format 2 also lacks `guide` and depth statistics. Format 1
# also lacks `relative_cache`, `init_hash` and frame hashes.
RUN_FORMAT = 4
RUNS_DIRECTORY = Path("runs")
PRETRAINED_DIRECTORIES = {name: Path(__file__).parent / name for name in ("shipped", "shipped-fast")}
RECORD_FILE, BEST_WEIGHTS_FILE, CHECKPOINT_FILE = "run.json", "best.safetensors", "last.safetensors"

type OptimizerStateGetter = Callable[[Tensor], dict[str, Tensor]]  # returns a weight's mutable optimizer state


class TrainingCache(StrictModel):
    """A cache that a run trained on."""

    cache: str
    relative_cache: str = ""  # its path relative to the run directory, which stays valid if both move together
    dataset: DatasetInfo
    size: Size
    content: str  # a digest of the training and validation frames
    fingerprints: dict[str, str]
    mirrored: dict[str, str]  # the fingerprints of the mirrored views that it trained on
    camera: TrainingCamera
    label_fingerprints: dict[str, str] = {}  # of the cues that only the loss reads, for pseudo-labels


class TrainingEnvironment(StrictModel):
    """The versions of ThirdEye and torch, and the device, that a run trained with."""

    thirdeye: str
    torch: str
    device: str  # "cpu", "cuda" or "mps"
    device_name: str  # the GPU's model, or the CPU's architecture


class RunRecord(TrainingCache):
    """The content of run.json. The inherited fields describe the first cache."""

    format: int = RUN_FORMAT
    recipe: StoredRecipe
    init: str | None = None  # the run whose weights this one started from
    init_hash: str = ""  # of those weights
    others: tuple[TrainingCache, ...] = ()
    cues: dict[PathComponent, CueVersion]
    steps: int
    code: dict[str, str] = {}  # source hashes of the custom network and losses, by import name
    processes: int = 1  # the initial process count, which determines the default batch size
    clips: bool = False  # whether it trained on clips, and so can carry its memory between frames
    finished: bool = False
    guide: PathComponent | None = None  # the cue, or "image", that steers the guided filter; None before format 3
    environments: tuple[TrainingEnvironment, ...] = ()  # in order of first use; several if it resumed in another
    inherits_scale: bool = False  # whether it keeps the metric scale of `init`, since no cache has one

    @model_validator(mode="after")
    def _validate_guide(self) -> Self:
        if self.guide not in (None, "image", *self.cues):
            raise ValueError(f"guide={self.guide!r} is not one of the run's cues")
        return self

    def get_guide(self) -> str:
        """Return the guide that the run trained with. Before format 3, that was its first cue of stride 1."""
        return self.guide or next((name for name, version in self.cues.items() if version.cue.stride == 1), "image")

    @property
    def sources(self) -> list[TrainingCache]:
        """All caches that the run trained on."""
        return [self, *self.others]

    @property
    def metric_sources(self) -> list[TrainingCache]:
        """The caches whose scenes the run predicts in metres. If there are none, it predicts relative depth."""
        return [source for source in self.sources if source.dataset.metric or self.inherits_scale]

    @property
    def cameras(self) -> list[TrainingCamera]:
        """The cameras of the metric caches, or of all caches if none is metric."""
        return [source.camera for source in self.metric_sources or self.sources]

    def build_network(self, custom_class: type[nn.Module] | None = None) -> FusionNetwork:
        """Build the untrained network. `custom_class` is the class that `recipe.model.network` names, if any."""
        cues, settings = [version.cue for version in self.cues.values()], self.recipe.model
        if custom_class is None:
            return FusionNetwork(cues, settings, self.get_guide())
        return CustomNetwork(cues, settings, custom_class)


class Run:
    """Reads and writes the files of a run. The directory need not exist yet."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)

    @classmethod
    def from_name(cls, name: str | os.PathLike[str] | None) -> Run:
        """Return the run at the path `name`, else the pretrained model `name`. For None, return the latest run."""
        if not name:
            return cls.find_latest()
        return cls(name) if cls(name).exists() else cls(PRETRAINED_DIRECTORIES.get(os.fspath(name), name))

    @classmethod
    def find_latest(cls) -> Run:
        """Return the most recently written run under runs/ that has weights, or raise RunError."""
        record_paths = [
            path for path in RUNS_DIRECTORY.glob(f"*/{RECORD_FILE}") if path.with_name(BEST_WEIGHTS_FILE).exists()
        ]
        if not record_paths:
            raise RunError(f"There is no trained run in {RUNS_DIRECTORY}/. Run `thirdeye train`, or set `run`.")
        return cls(max(record_paths, key=lambda path: path.stat().st_mtime_ns).parent)

    @property
    def is_pretrained(self) -> bool:
        """Whether this is one of the package's pretrained models."""
        return self.directory in PRETRAINED_DIRECTORIES.values()

    @property
    def name(self) -> str:
        """The name of a pretrained model, or the path of any other run."""
        return self.directory.name if self.is_pretrained else str(self.directory)

    def get_output_directory(self, command: str, name: str) -> Path:
        """Return the default directory for the results of `command` that are called `name`.

        It is inside the run, unless the run is read-only or part of the installed package.
        """
        if self.is_pretrained:
            return RUNS_DIRECTORY / "predictions" / self.name / command / name
        if is_writable_directory(directory := self.directory / command / name):
            return directory
        path = resolve_path(self.directory)
        return RUNS_DIRECTORY / "predictions" / f"{path.name}-{compute_digest(str(path))[:6]}" / command / name

    def resolve_training_cache(self) -> str:
        """Return the location of the first training cache. Raises ConfigurationError for a pretrained model."""
        if self.is_pretrained:
            raise ConfigurationError(f"The pretrained model {self.name!r} includes no cache. Set `cache`.")
        return self.resolve_cache_location(self.read_record())

    def exists(self) -> bool:
        """Return whether the directory holds a run record."""
        return (self.directory / RECORD_FILE).is_file()

    def read_record(self) -> RunRecord:
        """Read run.json, or raise RunError if it is missing, corrupt or of an unsupported format."""
        path = self.directory / RECORD_FILE
        if not self.exists():
            raise RunError(
                f"{self.directory} is not a run: it has no {RECORD_FILE}. Pass a directory that `thirdeye train` wrote."
            )
        failure, catch = f"{path} is damaged, or not ThirdEye's", (OSError, ValueError, KeyError, TypeError)
        with translate_errors(failure, "Restore it, or set another `run`.", catch, error_type=RunError):
            content = json.loads(path.read_bytes())
            if (run_format := content["format"]) not in range(1, RUN_FORMAT + 1):
                raise RunError(
                    f"{path} has format {run_format}, and this ThirdEye reads up to {RUN_FORMAT}. Upgrade it."
                )
            return RunRecord.model_validate(content)

    def write_record(self, record: RunRecord) -> None:
        """Write `record` to run.json atomically, in the current format."""
        content = record.model_copy(update={"format": RUN_FORMAT}).model_dump_json(indent=2)
        write_atomically(self.directory / RECORD_FILE, content.encode())

    def resolve_cache_location(self, source: TrainingCache) -> str:
        """Return the location of `source`: relative to the run if a cache is there, else its recorded location."""
        if "://" in source.cache or (not source.relative_cache and os.path.exists(source.cache)):
            return source.cache
        path = resolve_path(self.directory / (source.relative_cache or f"../../store/{Path(source.cache).name}"))
        return str(path) if os.path.exists(path / "zarr.json") else source.cache

    def compute_weights_hash(self) -> str:
        """Return the hash of the best weights' file, or raise RunError if it is missing or corrupt."""
        self.load_tensors(BEST_WEIGHTS_FILE)
        return hash_file(self.directory / BEST_WEIGHTS_FILE)

    def acquire_lock(self, stack: ExitStack, lock_name: str) -> None:
        """Create the directory, and lock its file `lock_name` until `stack` closes.

        Raises:
            RunError: Another training holds the lock, or the directory is not writable.
        """
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(self.directory / lock_name, blocking=False))
        except filelock.Timeout:
            raise self.make_lock_error() from None
        except OSError as error:
            raise RunError(
                f"Cannot write to {self.directory}: {summarize_exception(error)}. Use another directory."
            ) from error

    def make_lock_error(self) -> RunError:
        """Return the error for a directory that another training has locked."""
        return RunError(
            f"Another training is writing to {self.directory}. Wait for it to end, or use another directory."
        )

    def save_tensors(self, filename: str, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
        """Write `tensors`, their checksum and the JSON-serializable `metadata` to `filename` atomically."""
        # Copied, since safetensors rejects tensors that share memory.
        tensors = {
            key: value.detach().to("cpu", copy=True).contiguous()
            for key, value in _rename_tensors(tensors, to_stored_names).items()
        }
        header = {"notes": json.dumps(metadata), "checksum": _compute_checksum(tensors)}
        write_atomically(self.directory / filename, safetensors.torch.save(tensors, header))

    def load_tensors(self, filename: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors and the metadata of `filename`, or raise RunError if it is missing or corrupt."""
        path = self.directory / filename
        if not path.exists():
            raise RunError(f"{self.directory} has no {filename} yet. Run its `thirdeye train` command again to resume.")
        hint, catch = "Restore it, or train into another `run`.", (OSError, ValueError, safetensors.SafetensorError)
        with translate_errors(f"{path} is damaged", hint, catch, error_type=RunError):
            with safetensors.safe_open(path, "pt") as file:
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                header = file.metadata() or {}
            if header.get("checksum") != _compute_checksum(tensors):
                raise ValueError("it does not match its checksum")
            return _rename_tensors(tensors, from_stored_names), json.loads(header["notes"])

    def save_checkpoint(
        self, filename: str, network: nn.Module, get_state: OptimizerStateGetter, metadata: dict[str, Any]
    ) -> None:
        """Write a checkpoint.

        Args:
            filename: The file within the run directory.
            network: The network whose state is saved.
            get_state: Returns the optimizer state of each trainable weight.
            metadata: JSON-serializable values, such as the step.
        """
        tensors = {f"network/{key}": value for key, value in network.state_dict().items()}
        for name, weight in network.named_parameters():
            if weight.requires_grad:
                tensors |= {f"optimiser/{name}/{key}": value for key, value in get_state(weight).items()}
        self.save_tensors(filename, tensors, metadata)

    def load_checkpoint(self, filename: str, network: nn.Module, get_state: OptimizerStateGetter) -> dict[str, Any]:
        """Restore `network` and the optimizer state behind `get_state` from `filename`, and return its metadata."""
        tensors, metadata = self.load_tensors(filename)
        weights = {key.removeprefix("network/"): value for key, value in tensors.items() if key.startswith("network/")}
        load_state_strictly(network, weights, self.directory / filename)
        for key, value in tensors.items():
            if key.startswith("optimiser/"):
                _, weight_name, state_key = key.split("/")
                weight = network.get_parameter(weight_name)
                if value.shape == weight.shape:  # a fused optimizer needs moments with the weight's memory layout
                    get_state(weight)[state_key] = torch.empty_like(weight, requires_grad=False).copy_(value)
                else:
                    get_state(weight)[state_key] = value.to(weight.device, copy=True)
        return metadata

    def load_network(self, device: torch.device) -> FusionNetwork:
        """Return the network with its best weights, on `device` and in eval mode.

        Raises:
            RunError: The record or the weights are missing or corrupt.
            PluginError: The run's custom network is missing, changed or untrusted.
        """
        record, custom_class = self.read_record(), None
        if code_name := record.recipe.model.network:
            custom_class = load_network_class(code_name, record.code.get(code_name, ""), self.directory)
        network = record.build_network(custom_class)
        load_state_strictly(network, self.load_tensors(BEST_WEIGHTS_FILE)[0], self.directory / BEST_WEIGHTS_FILE)
        return network.to(device).eval()


def _rename_tensors(
    tensors: dict[str, Tensor], rename: Callable[[dict[str, Tensor]], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """Apply `rename` to all `tensors` except those of a custom network."""
    custom_tensors = {key: value for key, value in tensors.items() if re.match(r"(\w+/)?own\.", key)}
    return rename({key: value for key, value in tensors.items() if key not in custom_tensors}) | custom_tensors


def _compute_checksum(tensors: dict[str, Tensor]) -> str:
    # NumPy has no bfloat16.
    tensors = {key: value.float() if value.dtype == torch.bfloat16 else value for key, value in tensors.items()}
    arrays = {key: value.reshape(-1).numpy() for key, value in tensors.items()}
    return f"{compute_checksum(arrays):x}"


def find_superseded_cues_in_use(cache: Cache) -> dict[str, Path]:
    """Return the superseded fingerprints of `cache` that runs still need, each with the directory of one such run.

    Runs are searched for under the working directory, and under the parent of the directory that holds `cache`.
    """
    roots = [Path(), *([] if cache.store.is_remote else Path(cache.store.location).parents[1:2])]
    patterns = f"*/{RECORD_FILE}", f"*/*/{RECORD_FILE}", f"{RUNS_DIRECTORY}/**/{RECORD_FILE}"
    runs_by_fingerprint: dict[str, Path] = {}
    for path in (path for root in roots for pattern in patterns for path in sorted(root.glob(pattern))):
        with suppress(ThirdEyeError):  # another program's run.json
            record = Run(path.parent).read_record()
            for source in record.sources:
                fingerprints = list(source.fingerprints.values())
                if not record.finished:
                    fingerprints += [*source.mirrored.values(), *source.label_fingerprints.values()]
                runs_by_fingerprint = dict.fromkeys(fingerprints, path.parent) | runs_by_fingerprint
    superseded = cache.versions.keys() - cache.manifest.current_fingerprints
    return {fingerprint: run for fingerprint, run in runs_by_fingerprint.items() if fingerprint in superseded}
