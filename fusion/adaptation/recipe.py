"""The recipe of an adaptation: the `finetune` recipe, changed for training the adapter and the network together."""

from collections.abc import Mapping
from typing import Any

from ...common.errors import ConfigurationError
from ..runs.input_geometry import MAX_INPUT_SIDE
from ..runs.recipe import RECIPES, Recipe, load_recipe
from ..runs.run import Run

ADAPTATION_CHANGES = {
    "min_steps": 150,
    "batch_size": 2,
    "optimiser": "adamw",
    "learning_rate": 2e-4,
    "pull": 0,
    # With whole frames and no jitter, a frame has only two distinct images, whose frozen activations are cached.
    "augment": {"crop": (MAX_INPUT_SIDE, MAX_INPUT_SIDE), "brightness": 0, "cue_dropout": 0},
}


def build_adaptation_recipe(initial_run: Run, settings: Mapping[str, Any] | None, **overrides: Any) -> Recipe:
    """Return the recipe that adapts `initial_run`, with `settings` and `overrides` as in `load_recipe`.

    Raises:
        ConfigurationError: A setting is invalid, or does not apply to an adaptation.
    """
    base = RECIPES["finetune"].apply_changes(ADAPTATION_CHANGES)
    base = base.apply_changes({"model": initial_run.read_record().recipe.model.model_dump()})
    recipe = load_recipe(base, settings=settings, **overrides)
    if not recipe.keep_start or recipe.without:
        raise ConfigurationError(
            "An adaptation keeps the starting run's weights and cues. Remove keep_start and without from `settings`."
        )
    return recipe


def has_repeating_images(recipe: Recipe) -> bool:
    """Return whether `recipe` has the default augmentation, under which images repeat exactly."""
    default_augment = RECIPES["finetune"].apply_changes(ADAPTATION_CHANGES).augment
    return recipe.augment.model_copy(update={"mirror": True}) == default_augment
