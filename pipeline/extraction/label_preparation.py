"""Runs a labeller's per-recording step, which precedes the frame table and the per-frame labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from ...common.geometry.images import Size
from ...common.progress import create_progress_bar
from ..cache.manifest import CueVersion
from ..datasets.base import Source
from ..labels.base import ArtifactStore
from .hashes import FileHashes
from .workers import WorkerConfig


@dataclass
class ExtractionLabelContext:
    """The LabelContext of an extraction, which documents the methods and the other attributes.

    Attributes:
        artifacts: The labeller's stored results.
        hashes: The dataset's file hashes, which are refreshed in place.
        workers: The workers that run the tasks.
    """

    dry_run: bool
    size: Size
    versions: dict[str, CueVersion]
    device: torch.device
    artifacts: ArtifactStore
    hashes: FileHashes
    workers: WorkerConfig

    def compute_source_digests(self, sources: Sequence[Source]) -> list[str]:
        return self.hashes.compute_source_digests(sources)

    def compute_artifacts(self, tasks: Mapping[str, Callable[[], bytes]]) -> dict[str, bytes]:
        results = {key: content for key in tasks if (content := self.artifacts.read(key)) is not None}
        pending_tasks = {key: task for key, task in tasks.items() if key not in results}
        if self.dry_run or not pending_tasks:
            return results
        from . import cluster  # imported lazily: a cache that is up to date needs no Dask

        with (
            cluster.connect_cluster(self.workers) as client,
            create_progress_bar("label", len(pending_tasks), "task") as progress_bar,
        ):
            for key, content in cluster.run_artifact_tasks(client, pending_tasks):
                self.artifacts.write(key, content)
                results[key] = content
                progress_bar.update()
        return {key: results[key] for key in tasks}
