"""Recipes: overrides, validation and revisions."""

import json
from pathlib import Path

import pytest

from thirdeye import ConfigurationError, LossSettings, ModelSettings, Recipe
from thirdeye.fusion.runs.overrides import flatten_tables
from thirdeye.fusion.runs.recipe import RECIPES, load_recipe
from thirdeye.fusion.runs.run import RunRecord


@pytest.mark.parametrize("name", RECIPES)
def test_every_setting_has_a_dotted_key(name):
    assert load_recipe(settings=flatten_tables(RECIPES[name].model_dump(mode="json"))) == RECIPES[name]


def test_settings_override_only_their_keys():
    settings = {"model.bins": 32, "without": "edges", "augment.crop": [64, 96], "loss.own.my.losses:smooth": 0.5}
    recipe = load_recipe("paper", settings=settings, seed=3)
    assert recipe.model == RECIPES["paper"].model.model_copy(update={"bins": 32})
    assert (recipe.without, recipe.augment.crop, recipe.seed) == (("edges",), (64, 96), 3)
    assert recipe.loss.own == {"my.losses:smooth": 0.5}


@pytest.mark.parametrize(
    ("key", "suggestion"),
    [
        ("optimizer", "'optimiser'"),
        ("bins", "'model.bins' or 'loss.bins'"),
        ("loss.bin", "'loss.bins'"),
        ("modle.gating", "'model.gating'"),
        ("model.epochs", "'epochs'"),
    ],
)
def test_unknown_key_suggests_the_nearest(key, suggestion):
    with pytest.raises(ConfigurationError, match=f"'{key}' .did you mean {suggestion}"):
        load_recipe(settings={key: 1})


@pytest.mark.parametrize(
    ("table", "values", "message"),
    [
        (Recipe, {"optimizer": "adamw"}, "'optimiser'"),
        (Recipe, {"model": {"bins": 1}}, "model.bins=1"),
        (ModelSettings, {"gate_clamp": (0,)}, "gate_clamp.1"),
        (LossSettings, {"sky": -1}, "sky=-1"),
    ],
)
def test_invalid_constructor_argument_raises(table, values, message):
    with pytest.raises(ConfigurationError, match=message):
        table(**values)


def test_option_and_setting_conflict():
    with pytest.raises(ConfigurationError, match="seed"):
        load_recipe(settings={"seed": 1}, seed=2)


def test_stored_recipe_without_revision_keeps_its_behaviour():
    values = json.loads((Path(__file__).parents[1] / "format_1/run/run.json").read_text())
    values["recipe"]["loss"]["sky"] = 3
    recipe = RunRecord.model_validate(values).recipe
    assert (recipe.revision, recipe.loss.column_depth, recipe.augment.cue_corruption) == (1, 0.75, 0)
    assert not recipe.label_cues


def test_revision_1_of_paper_has_none_of_the_later_settings():
    recipe = load_recipe("paper", settings={"revision": 1})
    assert recipe == load_recipe("paper", default_revision=1)
    assert (recipe.input_cues, recipe.max_gradient_norm, recipe.loss.column_depth) == (None, 1, 0)
    for key in "v2_repeats", "v2_skip", "bin_prior", "initial_bins", "weighted_guide":
        assert getattr(recipe.model, key) == getattr(ModelSettings(), key) != getattr(RECIPES["paper"].model, key)


def test_later_setting_selects_the_current_revision():
    assert load_recipe("paper", settings={"model.v2_skip": True}, default_revision=1).revision == 2


def test_paper_takes_its_three_cues():
    available_cues = ["context", "edges", "layout", "normals", "prior"]
    assert RECIPES["paper"].select_cues(available_cues) == ["edges", "layout", "normals"]
    assert load_recipe(without=["edges"]).select_cues(available_cues) == ["context", "layout", "normals", "prior"]
