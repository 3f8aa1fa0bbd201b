"""Monocular depth estimation. Public names are imported lazily, so that `thirdeye --help` does not import torch."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.4.0"

# Both libraries send telemetry by default and read these variables once, when they load. Child processes inherit them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from .common.errors import (
        CacheError,
        ConfigurationError,
        DataError,
        DiskFullError,
        OutputError,
        PluginError,
        ResourceError,
        RunError,
        ThirdEyeError,
    )
    from .common.geometry.calibration import Calibration
    from .fusion.adaptation.adapt import Adapted, adapt
    from .fusion.evaluate import evaluate
    from .fusion.evaluation.scores import Evaluation, Score
    from .fusion.finetune import FineTuned, RecordingScores, finetune
    from .fusion.model.settings import ModelSettings
    from .fusion.prediction.depth_model import DepthModel, load
    from .fusion.prediction.result import Prediction
    from .fusion.reports.tables import Ablation, Comparison
    from .fusion.runs.recipe import AugmentSettings, LossSettings, Recipe
    from .fusion.sparse_depth.points import SparseDepth
    from .fusion.studies.ablate import ablate
    from .fusion.studies.compare import compare
    from .fusion.studies.probe import ProbeResult, probe
    from .fusion.training.train import Trained, train
    from .pipeline.cache.torch_dataset import CueDataset
    from .pipeline.cache.xarray_view import open_cache
    from .pipeline.datasets.custom import CustomDataset, Sample
    from .pipeline.extraction.config import DatasetKeywords
    from .pipeline.extraction.extract import extract
    from .pipeline.extraction.summary import Extracted
    from .specialists.core.base import CueMap, Images, Specialist
    from .specialists.core.cues import EDGES, INVERSE_PRIOR, LAYOUT, METRIC_PRIOR, NORMALS, Cue


_MODULES = {
    ".fusion.evaluate": ["evaluate"],
    ".fusion.evaluation.scores": ["Evaluation", "Score"],
    ".fusion.finetune": ["FineTuned", "RecordingScores", "finetune"],
    ".common.geometry.calibration": ["Calibration"],
    ".fusion.model.settings": ["ModelSettings"],
    ".fusion.prediction.depth_model": ["DepthModel", "load"],
    ".fusion.prediction.result": ["Prediction"],
    ".fusion.runs.recipe": ["AugmentSettings", "LossSettings", "Recipe"],
    ".fusion.studies.ablate": ["ablate"],
    ".pipeline.datasets.custom": ["CustomDataset", "Sample"],
    ".fusion.sparse_depth.points": ["SparseDepth"],
    ".pipeline.extraction.config": ["DatasetKeywords"],
    ".fusion.adaptation.adapt": ["Adapted", "adapt"],
    ".fusion.studies.probe": ["ProbeResult", "probe"],
    ".fusion.studies.compare": ["compare"],
    ".fusion.reports.tables": ["Ablation", "Comparison"],
    ".fusion.training.train": ["Trained", "train"],
    ".pipeline.cache.torch_dataset": ["CueDataset"],
    ".pipeline.cache.xarray_view": ["open_cache"],
    ".pipeline.extraction.extract": ["extract"],
    ".pipeline.extraction.summary": ["Extracted"],
    ".specialists.core.cues": ["EDGES", "INVERSE_PRIOR", "LAYOUT", "METRIC_PRIOR", "NORMALS", "Cue"],
    ".common.errors": [
        "CacheError",
        "ConfigurationError",
        "DataError",
        "DiskFullError",
        "OutputError",
        "PluginError",
        "ResourceError",
        "RunError",
        "ThirdEyeError",
    ],
    ".specialists.core.base": ["CueMap", "Images", "Specialist"],
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
