"""Recipes: all settings of the model and its training. The named recipes differ only in their values."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ...common.errors import ConfigurationError, translate_errors
from ...common.plugins import CodeName
from ...specialists.core.cues import EDGES, LAYOUT, NORMALS
from ..model.settings import ModelSettings
from ..model.settings_table import SettingsTable, translate_settings_errors
from .overrides import expand_dotted_keys, flatten_tables, merge_tables

RECIPE_REVISION = 2
# The settings that revision 1 lacks, with the values that reproduce it. `loss.column_depth` follows `loss.sky` there.
REVISION_1_SETTINGS = {
    "revision": 1,
    "input_cues": None,
    "max_gradient_norm": 1,
    "zero_init_fine_cues": False,
    "model.v2_repeats": 1,
    "model.v2_skip": True,
    "model.memory_temperature": 1,
    "model.bin_prior": "blended",
    "model.initial_bins": "prior",
    "model.weighted_guide": False,
    "loss.uncertainty": 0.01,
    "augment.cue_corruption": 0,
}
REVISION_1_COLUMN_DEPTH_RATIO = 0.25

Fraction = Annotated[float, Field(ge=0, lt=1)]
CueNames = Annotated[tuple[str, ...], BeforeValidator(lambda names: (names,) if isinstance(names, str) else names)]


class LossSettings(SettingsTable):
    """The training loss: the `[loss]` table of a recipe. A weight of 0 disables its term. Instances are immutable.

    Attributes:
        scale_invariance: The paper's lambda in the scale-invariant term, from 0 (mean squared log error) to 1 (fully
            scale-invariant).
        root: Whether to take the square root of the scale-invariant term, as BTS does.
        main: The weight of the scale-invariant term.
        absolute: The weight of the mean absolute error of log depth.
        gradient: The weight of the multi-scale gradient term.
        ssim: The weight of the SSIM term.
        cue: The weight of the cue penalty (Eq. 7).
        bins: The weight of the KL term, which gives each bin an equal fraction of the training depths.
        sky: The weight of the hinge loss on sky pixels that are predicted nearer than the last bin.
        column_depth: The weight of the L1 loss on solid cells above a lidar's field of view, against the depth of the
            highest measurement in their column.
        uncertainty: The weight of the uncertainty head's negative log-likelihood, which trains only that head.
        distillation: With `Recipe.keep_start`, the weight of the drift from the initial network's depth in regions
            without ground truth.
        flicker: On clips, the weight of the change in error between consecutive frames.
        own: Custom loss functions, or their `package.module:function` names, each with a positive weight. Each is
            called as `function(log_depth, batch)`.

    Raises:
        ConfigurationError: A keyword is unknown, or a value is out of range.
    """

    scale_invariance: Annotated[float, Field(ge=0, le=1)] = 0.5
    root: bool = True
    main: NonNegativeFloat = 1.0
    absolute: NonNegativeFloat = 1.0
    gradient: NonNegativeFloat = 1.0
    ssim: NonNegativeFloat = 0
    cue: NonNegativeFloat = 1e-5
    bins: NonNegativeFloat = 0.01
    sky: NonNegativeFloat = 2.0
    column_depth: NonNegativeFloat = 0.5
    uncertainty: NonNegativeFloat = 0.01  # small enough not to affect gradient clipping
    distillation: NonNegativeFloat = 0
    flicker: NonNegativeFloat = 2.0
    own: dict[CodeName, PositiveFloat] = {}

    def get_term_weight(self, term: str) -> float:
        """Return the weight of the loss term that the objective names `term`."""
        return self.own[term] if term in self.own else getattr(self, "main" if term == "scale_invariant" else term)


class AugmentSettings(SettingsTable):
    """Data augmentation: the `[augment]` table of a recipe. Instances are immutable.

    Attributes:
        crop: The (height, width) of random crops in pixels, rounded to the cues' strides. None means the full height,
            and a width of at most twice the height.
        mirror: Whether to flip frames horizontally at random.
        brightness: The maximum relative change of image brightness, in [0, 1). Each color channel varies by a further
            30% of it.
        cue_dropout: The probability, in [0, 1), that a frame's cue is replaced by noise with a matching variance.
        cue_corruption: The probability, in [0, 1), that a frame's cue is replaced by noise with its variance unchanged.
            It does not apply to `context`, `deep_context` or `prior`.

    Raises:
        ConfigurationError: A keyword is unknown, or a value is out of range.
    """

    crop: tuple[PositiveInt, PositiveInt] | None = None
    mirror: bool = True
    brightness: Fraction = 0.2
    cue_dropout: Fraction = 0.05
    cue_corruption: Fraction = 0.1


class Recipe(SettingsTable):
    """The settings of a training. Instances are immutable.

    Like a recipe file, a `Recipe` that is passed to `train` overrides only the fields that were set explicitly.

    Attributes:
        epochs: The number of passes over the training frames. Setting it clears the default `min_steps`.
        min_steps: The minimum number of steps, so that a small dataset gets more passes.
        steps: The exact number of steps. It overrides `epochs` and `min_steps`.
        batch_size: Frames per step, over all processes.
        optimiser: "muon" (Muon for matrices, AdamW for other weights) or "adamw".
        learning_rate: The peak learning rate of the cosine schedule.
        warmup: The fraction of the steps with a linear warmup, in [0, 1).
        weight_decay: The decoupled weight decay.
        max_gradient_norm: The L2 norm to which the gradient is clipped. 0 disables clipping.
        clips: The fraction of steps that train on clips of consecutive frames, if a cache has sequences.
        seed: The seed of the initialization, the frame order and the augmentation.
        zero_init_fine_cues: Without `init`, whether cues finer than 1/4 size, such as `edges`, start with zero weight
            in V2's input. A short training cannot unlearn random weights, which amplify a wrong cue. It does not
            apply to `prior`.
        keep_start: With `init`, whether to warm-start: keep its depth range and gate statistics, correct the scale
            first, and keep its weights unless training improves the validation AbsRel.
        pull: With `keep_start`, the decay to the initial weights: the fraction of the distance, in [0, 1), that one
            step removes at the peak learning rate.
        input_cues: The names of the cues that the network takes. None means all of the cache's.
        without: The names of the cues to omit from the network's input. The loss is unchanged.
        revision: The revision of the named recipes. 1 selects the training of runs of formats 1 to 3.
        model: The architecture.
        loss: The loss terms and their weights.
        augment: The data augmentation.

    Raises:
        ConfigurationError: A keyword is unknown, or a value is out of range.
    """

    epochs: PositiveInt = 12
    min_steps: NonNegativeInt = 100
    steps: PositiveInt | None = None
    batch_size: PositiveInt = 4
    optimiser: Literal["muon", "adamw"] = "muon"
    learning_rate: PositiveFloat = 2e-3
    warmup: Fraction = 0.05
    weight_decay: NonNegativeFloat = 0.3
    max_gradient_norm: NonNegativeFloat = 1
    clips: Annotated[float, Field(ge=0, le=1)] = 0.2
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    zero_init_fine_cues: bool = True
    keep_start: bool = False
    pull: Fraction = 0
    input_cues: CueNames | None = None
    without: CueNames = ()
    revision: Annotated[int, Field(ge=1, le=RECIPE_REVISION, strict=True)] = RECIPE_REVISION
    model: ModelSettings = ModelSettings()
    loss: LossSettings = LossSettings()
    augment: AugmentSettings = AugmentSettings()

    @property
    def label_cues(self) -> list[str]:
        """The cues from which the loss derives pseudo-labels even if the network does not take them."""
        return [LAYOUT.name] if self.revision > 1 and (self.loss.sky or self.loss.column_depth) else []

    @property
    def custom_code_names(self) -> list[str]:
        """The import names of the custom network and the custom losses."""
        return [name for name in (self.model.network, *self.loss.own) if name]

    def select_cues(self, available_cues: Iterable[str]) -> list[str]:
        """Return the names among `available_cues` that the network takes."""
        allowed_cues = (cue for cue in available_cues if self.input_cues is None or cue in self.input_cues)
        return [cue for cue in allowed_cues if cue not in self.without]

    def apply_changes(self, changes: Mapping[str, Any], subject: str = "The recipe") -> Recipe:
        """Return a validated copy with `changes` applied.

        Args:
            changes: Values by key. A table's settings are given as a nested dict, or by dotted keys such as
                "model.bins". "epochs" also clears `steps` and `min_steps`, unless those are given.
            subject: The origin of `changes`, which an error names.

        Raises:
            ConfigurationError: A key is unknown, or a value is out of range.
        """
        values: dict[str, Any] = self.model_dump() | ({"steps": None, "min_steps": 0} if "epochs" in changes else {})
        with translate_settings_errors(Recipe, subject):
            return Recipe.model_validate(merge_tables(values, expand_dotted_keys(changes)))


def _derive_column_depth_weight(recipe: Recipe) -> Recipe:
    return recipe.apply_changes({"loss.column_depth": REVISION_1_COLUMN_DEPTH_RATIO * recipe.loss.sky})


def _complete_stored_recipe(values: Any) -> Any:
    """Add the settings that a stored recipe of revision 1 lacks, so that its run keeps its behaviour."""
    if not isinstance(values, dict) or "revision" in values:
        return values
    return _derive_column_depth_weight(
        Recipe.model_validate(merge_tables(expand_dotted_keys(REVISION_1_SETTINGS), values))
    )


StoredRecipe = Annotated[Recipe, BeforeValidator(_complete_stored_recipe)]

RECIPES = {
    "default": Recipe(),
    "finetune": Recipe(
        epochs=4,
        min_steps=120,
        weight_decay=0,
        clips=0,
        keep_start=True,
        pull=0.05,
        loss=LossSettings(distillation=0.3),
        augment=AugmentSettings(cue_corruption=0),
    ),
    "paper": Recipe(
        epochs=30,
        min_steps=0,
        batch_size=8,
        optimiser="adamw",
        learning_rate=6e-4,
        warmup=0,
        clips=0,
        weight_decay=0.01,
        max_gradient_norm=0,
        zero_init_fine_cues=False,
        input_cues=(EDGES.name, NORMALS.name, LAYOUT.name),
        model=ModelSettings(
            gate_clamp=(-2, 4),
            frame_gate=False,
            v1_widths=(64, 64),
            v2_width=64,
            v2_window=7,
            v2_repeats=2,
            v2_skip=False,
            v3_widths=(96, 192),
            v3_blocks=(2, 2),
            v3_mlp_ratio=4,
            coarse_cues_join_v3=False,
            bins_layers=3,
            bin_prior="empirical",
            initial_bins="log",
            upsampling="guided",
            weighted_guide=True,
            camera=False,
        ),
        loss=LossSettings(root=False, absolute=0, gradient=0.1, ssim=0.05, sky=0, column_depth=0),
        augment=AugmentSettings(brightness=0, cue_dropout=0, cue_corruption=0),
    ),
}


# From this number of training frames, the default recipe uses the schedule of published models, which needs a GPU.
LARGE_DATASET_MIN_FRAMES = 5_000
LARGE_DATASET_OVERRIDES = {"epochs": 30, "batch_size": 8, "learning_rate": 1e-3, "weight_decay": 0.02}


def _build_large_dataset_recipe(process_count: int) -> Recipe:
    """Give each process a full batch, so that no GPU idles, and scale the learning rate by the square-root rule.

    The rule is not tuned. The rate is capped at that of small datasets, the highest that is known to be stable.
    """
    recipe = RECIPES["default"].apply_changes(LARGE_DATASET_OVERRIDES)
    learning_rate = min(recipe.learning_rate * process_count**0.5, RECIPES["default"].learning_rate)
    return recipe.apply_changes({"batch_size": recipe.batch_size * process_count, "learning_rate": learning_rate})


def _read_recipe_changes(source: str | os.PathLike[str] | Recipe) -> tuple[str, dict[str, Any]]:
    """Return the name of the base recipe of `source`, and the settings that `source` sets explicitly."""
    if isinstance(source, Recipe):
        return "default", source.model_dump(exclude_unset=True)
    if os.fspath(source) in RECIPES:
        return os.fspath(source), {}
    hint = f"`recipe` must be {', '.join(RECIPES)} or a UTF-8 TOML file."
    with translate_errors(f"Cannot read the recipe {source}", hint, error_type=ConfigurationError):
        changes = tomllib.loads(Path(source).read_text("utf-8-sig"))
        if str(base_name := changes.pop("base", "default")) not in RECIPES:
            raise ValueError(f"base={base_name!r} is not the name of a recipe")
    return base_name, changes


def load_recipe(
    source: str | os.PathLike[str] | Recipe = "default",
    frame_count: int = 0,
    initial_model: ModelSettings | None = None,
    process_count: int = 1,
    settings: Mapping[str, Any] | None = None,
    default_revision: int = RECIPE_REVISION,
    **overrides: Any,
) -> Recipe:
    """Build the complete recipe of a training.

    Args:
        source: A key of RECIPES, a TOML file of changes to its `base`, or a `Recipe`.
        frame_count: The number of training frames, which selects the default schedule.
        initial_model: The architecture of the run to start from. It applies wherever `source` sets no other.
        process_count: The number of processes. It scales the large-dataset schedule unless a batch size is set.
        settings: Values that override `source`, by dotted key, as in {"model.bins": 32}.
        default_revision: The revision of the base recipe, as that of a run to resume. It does not apply if `source`
            or `settings` contains a key that revision 1 lacks, such as `revision`.
        **overrides: Further recipe fields that override `source`. None values are ignored.

    Raises:
        ConfigurationError: The file is unreadable, or a setting is unknown, out of range, or in both `settings`
            and `overrides`.
    """
    overrides = {key: value for key, value in overrides.items() if value is not None}
    settings = expand_dotted_keys(settings or {})
    if repeated_keys := sorted(settings.keys() & overrides.keys()):
        raise ConfigurationError(f"`{repeated_keys[0]}` is also given in `settings`. Remove one of the two.")
    overrides |= settings
    base_name, changes = _read_recipe_changes(source)
    recipe = RECIPES[base_name]
    if base_name == "default" and frame_count >= LARGE_DATASET_MIN_FRAMES:
        recipe = _build_large_dataset_recipe(1 if "batch_size" in changes | overrides else process_count)
    explicit_values = flatten_tables(changes) | flatten_tables(overrides)
    if explicit_values.keys() & REVISION_1_SETTINGS.keys():
        default_revision = RECIPE_REVISION
    if is_revision_1 := explicit_values.get("revision", default_revision) == 1:
        recipe = recipe.apply_changes(REVISION_1_SETTINGS)
    if initial_model and base_name != "paper":
        recipe = recipe.model_copy(update={"model": initial_model})
    recipe = recipe.apply_changes(changes, f"The recipe {source}").apply_changes(overrides, "An override")
    if is_revision_1 and "loss.column_depth" not in explicit_values:
        recipe = _derive_column_depth_weight(recipe)
    return recipe
