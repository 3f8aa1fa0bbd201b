"""The arms (variants) of an ablation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...common.errors import ConfigurationError
from ...pipeline.cache import Manifest
from ...specialists.dinov2.specialist import CONTEXT_CUES
from ..runs.recipe import Recipe

FULL_ARM, NO_CONTEXT_ARM = "full", "no-context"
MEMORY_SLOT_COUNTS = (0, 8, 128)


class Arm(NamedTuple):
    """One ablation variant.

    Attributes:
        without: The cues that it removes.
        model_overrides: Its changes to the recipe's model settings.
        specialist: A cue that it swaps or adds, with the specialist's name and weights path.
        reference: The name of the arm that it is tested against.
    """

    without: tuple[str, ...] = ()
    model_overrides: Mapping[str, Any] = {}
    specialist: tuple[str, str, Path | None] | None = None
    reference: str = FULL_ARM

    def apply_to(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with this arm's changes."""
        return recipe.apply_changes({"without": (*recipe.without, *self.without), "model": dict(self.model_overrides)})


def build_arms(
    manifest: Manifest, recipe: Recipe, swaps: Mapping[str, str], weights: Mapping[str, Path]
) -> dict[str, Arm]:
    """Return every arm that applies to a cache and a recipe, by name.

    Args:
        manifest: The cache's manifest.
        recipe: The base recipe.
        swaps: For each cue, a specialist that gets its own arm. If empty, edges are swapped for classical ones.
        weights: For each cue in `swaps`, the path of its weights.

    Raises:
        ConfigurationError: If `weights` names a cue that is not in `swaps`.
    """
    if unused_cues := weights.keys() - swaps.keys():
        raise ConfigurationError(
            f"`weights` names the cue {min(unused_cues)!r}, which `swaps` does not. Add the swap, or omit the weights."
        )
    cues = recipe.select_cues(manifest.cues)
    arms = {FULL_ARM: Arm()} | _build_cue_removal_arms(cues) | _build_model_arms(recipe)
    if not swaps and "edges" in cues and manifest.versions[manifest.cues["edges"]].specialist != "classical":
        swaps = {"edges": "classical"}
    for cue, specialist in swaps.items():
        short_name = Path(specialist).stem.replace(":", "-")
        arms[f"{cue}-{short_name}"] = Arm(specialist=(cue, specialist, weights.get(cue)))
    if "layout" in cues and "blur" not in cues:
        arms["blur-for-layout"] = Arm(("layout",), specialist=("blur", "classical", None))
    return arms


def select_arms(available: Mapping[str, Arm], names: Sequence[str]) -> dict[str, Arm]:
    """Return the arms `names` of `available` and their references, or raise ConfigurationError for an unknown name."""
    if unknown := [name for name in names if name not in available]:
        raise ConfigurationError(f"`arms` must be among {', '.join(available)} for this cache, got {unknown[0]!r}.")
    required = {FULL_ARM, *names, *(available[name].reference for name in names)}
    return {name: arm for name, arm in available.items() if name in required}


def _build_cue_removal_arms(cues: Sequence[str]) -> dict[str, Arm]:
    context_cues = tuple(cue for cue in cues if cue in CONTEXT_CUES)
    other_cues = [cue for cue in cues if cue not in context_cues]
    arms = {f"no-{cue}": Arm((cue,)) for cue in other_cues}
    if context_cues:
        # The context features come from the backbone of the other cues, and can substitute for any of them.
        arms[NO_CONTEXT_ARM] = Arm(context_cues)
        for cue in other_cues:
            arms[f"{NO_CONTEXT_ARM}-no-{cue}"] = Arm((*context_cues, cue), reference=NO_CONTEXT_ARM)
    return arms | {"no-cues": Arm(tuple(cues))}


def _build_model_arms(recipe: Recipe) -> dict[str, Arm]:
    settings, arms = recipe.model, {}
    for slot_count in MEMORY_SLOT_COUNTS:
        if slot_count != settings.memory_slots and not settings.network:
            name = f"memory-{slot_count}" if slot_count else "no-memory"
            arms[name] = Arm(model_overrides={"memory_slots": slot_count})
    if settings.gating:
        arms["no-gating"] = Arm(model_overrides={"gating": False})
    if settings.memory_slots and settings.learn_eta:
        arms["eta-frozen"] = Arm(model_overrides={"learn_eta": False})
    return arms
