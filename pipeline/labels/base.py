"""The base class of labellers, which compute depth from a dataset's images, and the types that they exchange."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import xxhash

from ...common.geometry.images import Size
from ...common.hashing import compute_digest
from ..cache.manifest import CueVersion
from ..cache.store import ARTIFACTS_KEY, Store
from ..datasets.base import Dataset, DatasetInfo, Frame, Source

if TYPE_CHECKING:
    import torch


class Label(NamedTuple):
    """The computed depth of one frame, on the source image's own pixel grid or a scaled copy of it.

    Attributes:
        depth: (H, W) float32 metres along the optical axis, and 0 where there is no label.
        log_variance: (H, W) float32, the natural logarithm of the variance of log depth. Ignored where `depth` is 0.
    """

    depth: np.ndarray
    log_variance: np.ndarray


class ArtifactStore:
    """The results of the per-recording step of the labeller `name`, which are kept in the cache at `store`."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._directory = store, f"{ARTIFACTS_KEY}/{name}"

    def read(self, key: str) -> bytes | None:
        """Return the artifact `key`, or None if it is missing or damaged."""
        digest, _, content = (self._store.read(f"{self._directory}/{key}") or b"").partition(b"\n")
        return content if digest == xxhash.xxh3_64_hexdigest(content).encode() else None

    def write(self, key: str, content: bytes) -> None:
        """Atomically store `content` as the artifact `key`, after a line with its digest."""
        digest = xxhash.xxh3_64_hexdigest(content).encode()
        self._store.write_many({f"{self._directory}/{key}": digest + b"\n" + content})


class LabelContext(Protocol):
    """The services that an extraction offers to `Labeller.prepare`.

    Attributes:
        dry_run: Whether nothing may be written.
        size: The cache's (height, width).
        versions: The cues that the extraction computes, by name.
        device: The device for work in this process.
    """

    dry_run: bool
    size: Size
    versions: dict[str, CueVersion]
    device: torch.device

    def compute_source_digests(self, sources: Sequence[Source]) -> list[str]:
        """Return a digest of the file contents and settings of each of `sources`."""

    def compute_artifacts(self, tasks: Mapping[str, Callable[[], bytes]]) -> dict[str, bytes]:
        """Return the result of each of `tasks`, by key. A key must be a digest of all that determines its result.

        Stored results are read. The other tasks, which must be picklable, run under Dask, and each result is stored
        as it arrives. A dry run omits them from the result.
        """


class Labeller:
    """The base class of labellers. An instance is pickled for the workers, so it holds only settings.

    A subclass sets `name` and `revision`, and implements `prepare` and `compute_label`.

    Args:
        dataset: The reader, whose options configure the labeller.
        artifacts: The stored results of `prepare`.

    Attributes:
        name: The value of the `labels` option, which also names the ground truth layer.
        revision: Incremented when the labels of the same inputs change.
        sparse: Whether the labels are scattered points.
        metric: False if the labels have an unknown scale.
    """

    name: str
    revision: str
    sparse = False
    metric = True

    def __init__(self, dataset: Dataset, artifacts: ArtifactStore) -> None:
        self.dataset, self.artifacts = dataset, artifacts

    @property
    def fingerprint(self) -> str:
        """A digest of the labelling method. Each frame's source adds its files and calibration."""
        return compute_digest(self.name, self.revision)

    def describe_dataset(self) -> DatasetInfo:
        """Return the properties of the dataset when it trains on these labels alone."""
        changes = {"training_truths": (self.name,), "sparse": self.sparse, "metric": self.metric}
        return self.dataset.info.model_copy(update=changes)

    def add_source(self, frame: Frame, source: Source) -> Frame:
        """Return `frame` with a label that `source` and the fingerprint determine."""
        source = source._replace(settings=compute_digest(self.fingerprint, source.settings))
        return replace(frame, ground_truths=frame.ground_truths | {self.name: source})

    def prepare(self, frames: list[Frame], context: LabelContext) -> list[Frame]:
        """Run the per-recording step. It precedes the frame table, so it may omit frames or change their calibration.

        Args:
            frames: The dataset's selected frames.
            context: File digests, and a runner for costly tasks.

        Returns:
            The frames to extract. Each one that gets a label has passed through `add_source`.

        Raises:
            DataError: The recording cannot be labelled.
        """
        raise NotImplementedError

    def compute_label(self, frame: Frame) -> Label:
        """Return the label of `frame`. Several threads of a worker may call this at once."""
        raise NotImplementedError
