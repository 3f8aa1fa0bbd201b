"""Sampling, augmentation and loading of training batches."""

import numpy as np
import pytest
import torch

from thirdeye.common.geometry.tensors import compute_rays
from thirdeye.fusion.data.augment import CLEAN_LAYOUT_KEY, SampleSpec, compute_crop_size
from thirdeye.fusion.data.device_cache import DeviceFrameCache, count_stored_bytes
from thirdeye.fusion.data.loader import load_batches
from thirdeye.fusion.data.training_set import open_training_set, plan_batches
from thirdeye.fusion.runs.recipe import load_recipe
from thirdeye.pipeline.cache import Cache, FieldSpec, Reader
from thirdeye.pipeline.cache.field_specs import FieldEncoding, build_field_specs


@pytest.fixture
def training_set(template):
    opened_cache = Cache.open(template / "photos.zarr")
    return open_training_set(opened_cache, opened_cache.manifest.cues)


def test_crop_and_mirror_keep_fields_and_intrinsics_aligned(training_set):
    def compute_points(batch):
        return compute_rays(batch["intrinsics"], batch["depth"].shape[2:]) * batch["depth"]

    mirror_x = torch.tensor([-1, 1, 1])[:, None, None]
    for seed in range(8):
        (top, left), mirror = (np.random.default_rng(seed).integers(0, 4, 2) * 4).tolist(), seed % 2 == 1
        plans = [
            [SampleSpec(training_set.reader, training_set.train[seed])],
            [SampleSpec(training_set.reader, training_set.train[seed], (top, left, 16, 24), mirror)],
        ]
        uncropped, cropped = (
            {**batch, "points": compute_points(batch)} for batch in load_batches(plans, torch.device("cpu"))
        )
        for key in cropped.keys() - {"intrinsics", "metric"}:
            stride = 32 // uncropped[key].shape[2]
            expected = uncropped[key][..., top // stride :, left // stride :][..., : 16 // stride, : 24 // stride]
            if mirror:
                expected = expected.flip(3) * mirror_x if key in ("normals", "points") else expected.flip(3)
            torch.testing.assert_close(cropped[key], expected)


def test_crop_size_is_a_multiple_of_every_stride():
    strides = [1, 16]
    assert compute_crop_size((352, 1216), strides, None) == ((352, 704), 16)
    assert compute_crop_size((100, 320), strides, (50, 100)) == ((100, 96), 16)


def test_batch_plan_resumes_from_any_step(training_set):
    recipe = load_recipe(batch_size=10, augment={"crop": (16, 16)})
    assert list(plan_batches([training_set], recipe, 4, 6)) == list(plan_batches([training_set], recipe, 0, 6))[4:]


def test_epochs_reshuffle_and_redraw_augmentation(training_set):
    steps = list(plan_batches([training_set], load_recipe(batch_size=10, augment={"crop": (16, 16)}), 0, 6))
    epochs = [[spec for batch in steps[start : start + 3] for spec in batch] for start in (0, 3)]
    assert all(sorted(spec.row for spec in epoch) == training_set.train for epoch in epochs)
    assert [spec.row for spec in epochs[0]] != [spec.row for spec in epochs[1]]
    assert len({(spec.crop_box, spec.mirror) for epoch in epochs for spec in epoch}) > 30


@pytest.mark.parametrize("fraction", [0.1, 1])
def test_cue_dropout_adds_its_error_to_the_variance(training_set, fraction):
    plans = [
        [SampleSpec(training_set.reader, training_set.train[0])],
        [SampleSpec(training_set.reader, training_set.train[0], noise=(("normals", fraction),))],
    ]
    clean, noisy = load_batches(plans, torch.device("cpu"))
    assert {key for key in clean if not torch.equal(clean[key], noisy[key])} == {"normals", "normals_log_variance"}
    assert noisy["normals"].std() == pytest.approx(fraction / 3**0.5, rel=0.15)
    variance = (noisy["normals"] - clean["normals"]).square().mean() + clean["normals_log_variance"].exp().mean()
    assert noisy["normals_log_variance"].unique().item() == pytest.approx(variance.log().item(), abs=0.04)


def test_device_cache_gives_identical_batches_without_rereading(cli, cache, monkeypatch):
    cli("extract --dataset folder --root photos --specialist ramp=probes:Ramp")  # which has a mirrored view
    opened_cache, cpu, frame_cache = Cache.open(cache), torch.device("cpu"), DeviceFrameCache()
    training_set = open_training_set(
        opened_cache, opened_cache.manifest.cues, opened_cache.manifest.mirrored, opened_cache.list_frames("train")[:3]
    )
    recipe = load_recipe(augment={"crop": (16, 16), "cue_dropout": 0.3})
    plan = list(plan_batches([training_set], recipe, 0, 12))
    expected = list(load_batches(plan, cpu, recipe.augment))
    frame_cache.enabled = True
    torch.testing.assert_close(list(load_batches(plan, cpu, recipe.augment, frame_cache)), expected, atol=0, rtol=0)
    byte_count = sum(frame.untyped_storage().nbytes() for frame in frame_cache.entries.values())
    assert byte_count == count_stored_bytes(training_set.reader, training_set.train)
    monkeypatch.setattr(training_set.reader, "read", None)
    torch.testing.assert_close(list(load_batches(plan, cpu, recipe.augment, frame_cache)), expected, atol=0, rtol=0)


def test_additional_field_needs_only_a_spec(template, monkeypatch):
    """The extra field is the ground truth, in centimetres. It equals the training depth, which is not resized here."""
    cache = Cache.open(template / "photos.zarr")
    encoding = FieldEncoding(100 * cache.manifest.dataset.depth_step)
    field = FieldSpec("centimetres", "label", cache.truths["depth"], encoding, missing_value=7)
    rows = [*cache.rows[:2], cache.rows[2]._replace(truths={})]
    original_bytes = count_stored_bytes(Reader(cache, rows), rows)
    monkeypatch.setattr(
        "thirdeye.pipeline.cache.reader.build_field_specs", lambda *arguments: [*build_field_specs(*arguments), field]
    )
    reader, frame_cache = Reader(cache, rows), DeviceFrameCache()
    frame_cache.enabled = True
    assert count_stored_bytes(reader, rows) - original_bytes == 3 * 32 * 48 * 4  # three uint32 frames
    specs = [SampleSpec(reader, row, (4, 8, 16, 24), mirror=index == 1) for index, row in enumerate(rows)]
    for _ in range(2):  # the second pass is served by `frame_cache`
        (batch,) = load_batches([specs], torch.device("cpu"), load_recipe().augment, frame_cache)
        torch.testing.assert_close(batch["centimetres"][:2], 100 * batch["depth"][:2])
        torch.testing.assert_close(batch["centimetres"][2], torch.full((1, 16, 24), 0.07))
        assert batch["valid"][:2].all() and not batch["valid"][2].any()
        monkeypatch.setattr(reader, "read", None)


def test_decoding_does_not_modify_its_input():
    stored = torch.tensor([1.0, 3.0])
    assert FieldEncoding(scale=3, divisor=2, offset=-1).decode(stored).tolist() == [0.5, 3.5]
    assert stored.tolist() == [1, 3]


def test_cue_corruption_changes_only_cue_values(training_set):
    batches = []
    for probability in 0, 0.99:
        recipe = load_recipe(augment={"cue_dropout": 0, "cue_corruption": probability})
        batches += load_batches(plan_batches([training_set], recipe, 0, 1), torch.device("cpu"), recipe.augment)
    clean_batch, corrupted_batch = batches
    changed_keys = {key for key, value in clean_batch.items() if not torch.equal(value, corrupted_batch[key])}
    assert changed_keys == {"edges", "layout", "normals"}
    assert torch.equal(corrupted_batch[CLEAN_LAYOUT_KEY], clean_batch["layout"])
