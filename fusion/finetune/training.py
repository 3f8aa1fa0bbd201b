"""The training stages of `finetune`: `train` on frozen cues, `specialists adapt`, and the refit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...pipeline.extraction.config import ExtractionConfig
from ..adaptation.adapt import adapt
from ..adaptation.recipe import build_adaptation_recipe
from ..runs.recipe import RECIPE_REVISION, Recipe, load_recipe
from ..runs.run import Run
from ..training.train import train
from .recordings import SurveyedRecording, prepare_refit_cache
from .stages import StageRunner

RECIPE_NAME = "finetune"
# The settings of a refit that only estimates the scale again, which precedes the first step.
SCALE_ONLY_SETTINGS = {"learning_rate": 1e-9, "pull": 0}


@dataclass(frozen=True)
class Training:
    """The training of `initial_run`. The other attributes are the parameters of `finetune` with the same names."""

    initial_run: Run
    steps: int | None
    seed: int | None
    settings: Mapping[str, Any]

    @property
    def loss_settings(self) -> dict[str, Any]:
        """The settings that also apply to the adaptation, which has its own optimizer and augmentation."""
        return {key: value for key, value in self.settings.items() if key.partition(".")[0] == "loss"}

    def build_recipe(self, revision: int = RECIPE_REVISION) -> Recipe:
        """Return the recipe that `train_network` uses in a run of the recipe's `revision`."""
        model = self.initial_run.read_record().recipe.model
        return load_recipe(RECIPE_NAME, 0, model, 1, self.settings, revision, steps=self.steps, seed=self.seed)

    def build_adaptation_recipe(self) -> Recipe:
        """Return the recipe that `adapt_backbone` uses."""
        return build_adaptation_recipe(self.initial_run, self.loss_settings, steps=self.steps, seed=self.seed)

    def train_network(self, stages: StageRunner, caches: list[str], run: Run) -> int:
        """Train `run` on the frozen cues of `caches`, as one of `stages`, and return the step that it keeps."""
        keywords = self._build_keywords(caches, self.initial_run, run, self.settings)
        return stages.run("train", train, recipe=RECIPE_NAME, **keywords).best_step

    def adapt_backbone(self, stages: StageRunner, caches: list[str], frozen_run: Run, run: Run) -> int:
        """Adapt `frozen_run`, the result of `train_network`, as `run`, and return the step that it keeps.

        It starts from that result because its learning rate is too low to fit the fusion network to a new camera.
        """
        keywords = self._build_keywords(caches, frozen_run, run, self.loss_settings)
        return stages.run("specialists adapt", adapt, **keywords).best_step

    def train_final_run(
        self,
        stages: StageRunner,
        recordings: Sequence[SurveyedRecording],
        configs: Sequence[ExtractionConfig],
        scored_run: Run,
        final_run: Run,
        best_step: int,
    ) -> None:
        """Continue `scored_run` as `final_run` on all frames of `recordings`, which `configs` extracted.

        Few or no validation frames remain, so it trains for the `best_step` steps that `train_network` kept. The
        backbone is frozen, with its adapter if it has one.
        """
        caches = [
            stages.extract(prepare_refit_cache(config)).cache if item.has_held_out_segments else item.cache
            for item, config in zip(recordings, configs, strict=True)
        ]
        settings = {key: value for key, value in self.settings.items() if key not in ("steps", "epochs")}
        settings |= SCALE_ONLY_SETTINGS if best_step <= 1 else {}
        continuation = replace(self, initial_run=scored_run, steps=max(best_step, 1), settings=settings)
        continuation.train_network(stages, caches, final_run)

    def _build_keywords(self, caches: list[str], init: Run, run: Run, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "cache": caches,
            "run": run.name,
            "init": init.name,
            "steps": self.steps,
            "seed": self.seed,
            "settings": settings,
        }
