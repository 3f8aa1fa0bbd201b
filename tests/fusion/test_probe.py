"""`thirdeye probe`, and its perturbations and measures against values computed by hand."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import thirdeye
from thirdeye.fusion.data.loader import iterate_eval_batches
from thirdeye.fusion.model.network import NetworkOutput
from thirdeye.fusion.studies import perturbations
from thirdeye.fusion.studies.carried_memory import find_segments, probe_carried_memory
from thirdeye.fusion.studies.perturbed_scores import summarize_slot_changes
from thirdeye.fusion.studies.probe import probe
from thirdeye.fusion.studies.reliance import probe_reliance
from thirdeye.fusion.studies.text import format_probe_result
from thirdeye.pipeline.cache import Cache, Reader

CPU = torch.device("cpu")


@pytest.fixture
def frames(template):
    """The reader of four test frames, and those frames."""
    cache = Cache.open(template / "photos.zarr")
    rows = cache.list_frames("test")[:4]
    return Reader(cache, rows), rows


def make_output(log_depth, memory=None):
    return NetworkOutput(log_depth, None, memory, None, torch.zeros_like(log_depth))


def test_probes_change_the_error_and_restore_the_network(cli, trained_run):
    result = cli.json("probe --out out --run", trained_run)
    probes = result["probes"]
    intact_scores = cli.json("eval --out out --run", trained_run)
    assert probes.pop("intact")["abs_rel"] == pytest.approx(intact_scores["abs_rel"])
    assert len(probes) == 9 + 3 * 5
    assert all(probe["abs_rel_change"] and 0 < probe["slot_entropy"] <= 5 for probe in probes.values())
    # This probe runs after those that hook the memory, so it would differ if a hook remained.
    noisy_scores = cli.json("eval --noise layout --out out --run", trained_run)
    assert probes["noise for layout"]["abs_rel"] == pytest.approx(noisy_scores["abs_rel"])
    assert probes["η times 0"]["write_gate"] == 0
    assert probes["Gaussian noise of 2 on edges"]["slot_change"] > 0
    assert np.shape(result["repeated_frame"]["eta"]) == (8, 4)
    assert result["blank_frames"]["during"] > 0


def test_probe_prints_write_gates(cli, trained_run):
    output = cli("probe --frames 1 --only memory --only edges --out out --run", trained_run).stdout
    assert "write gate" in output and "reliance on" in output and "noise" not in output


def test_forgetting_scores_a_trained_copy(trained_run, template, read_files):
    original_files, cache = read_files(trained_run), template / "photos.zarr"
    result = probe(trained_run, only=["video"], next_cache=cache, next_steps=1, out="out")
    expected = thirdeye.evaluate("out/after-photos-1", cache).scores[0].means["abs_rel"]
    assert result.probes["after 1 step on photos"]["abs_rel"] == pytest.approx(expected)
    assert expected != result.probes["intact"]["abs_rel"]
    assert result.domain_switch.drift[0] > result.domain_switch.drift[-1]
    assert f"{result.next_abs_rel:.4f}" in "".join(format_probe_result(result))
    assert read_files(trained_run) == original_files


@pytest.mark.parametrize("arguments", [{"only": ["slots"]}, {"frames": 0}, {"next_steps": 1.5}])
def test_invalid_parameter_raises(arguments):
    with pytest.raises(thirdeye.ConfigurationError, match=next(iter(arguments))):
        probe(**arguments)


def test_mask_edges_zeroes_a_quarter_of_the_map():
    assert perturbations.mask_edges({"edges": torch.ones(3, 1, 8, 12)}, torch.Generator())["edges"].mean() == 0.75


def test_corruption_is_the_noise_of_eval_with_the_original_variance(frames):
    (batch,), (noisy_batch,) = (iterate_eval_batches(*frames, CPU, 4, noise) for noise in ((), ["edges"]))
    corrupted_batch = perturbations.create_cue_corruption("edges", *frames)(batch)
    torch.testing.assert_close(corrupted_batch, batch | {"edges": noisy_batch["edges"]})
    assert not torch.equal(batch["edges"], noisy_batch["edges"])


def test_mismatched_cue_is_that_of_another_frame(frames):
    first_batch, second_batch = iterate_eval_batches(*frames, CPU, 2)
    donated_maps = {key: second_batch[key] for key in ("edges", "edges_log_variance")}
    actual = perturbations.create_cue_mismatch("edges", *frames)(first_batch)
    torch.testing.assert_close(actual, first_batch | donated_maps)


def test_gaussian_noise_adds_its_variance():
    batch = {"edges": torch.full((1, 1, 100, 100), 0.4), "edges_log_variance": torch.full((1, 1, 100, 100), 0.01).log()}
    noisy_batch = perturbations.add_cue_noise(batch, "edges", 0.5, torch.Generator().manual_seed(0))
    assert noisy_batch["edges"].std() == pytest.approx(0.2, rel=0.03)
    assert noisy_batch["edges_log_variance"].exp().mean() == pytest.approx(0.01 + 0.2**2)


def test_texture_scaling_preserves_edges():
    image = 0.15 + 0.02 * torch.randn(1, 3, 24, 24, generator=torch.Generator().manual_seed(0))
    image[..., 12:] += 0.7
    for factor, expected_std in (0, 0), (3, 0.06):
        scaled = perturbations.scale_texture(image, factor)
        assert scaled[..., :8].std() == pytest.approx(expected_std, abs=0.005)
        assert (scaled[..., 12] - scaled[..., 11]).mean() == pytest.approx(0.7, abs=0.03)


def test_slot_change_values():
    memories = torch.tensor([1.0, 1.1, 1.5]).view(1, 3, 1).expand(2, 3, 4)
    expected = {"slot_change": 0.2, "top_slot": 2, "top_slot_ratio": 2.5}
    assert summarize_slot_changes(memories, torch.ones(2, 3, 4)) == pytest.approx(expected)


def test_reliance_shifts_to_the_cue_that_replaces_edges(frames):
    def predict(batch):
        has_edges = batch["edges"] > 0
        layout_norm = batch["layout"].abs().amax((1, 2, 3), keepdim=True)
        return make_output(torch.where(has_edges, 1, 3 * layout_norm.sign()))

    reader, rows = frames
    decode = reader.decode
    reader.decode = lambda quantized: decode(quantized) | {"edges": torch.ones(4, 1, 32, 48)}
    predictor = SimpleNamespace(network=predict, reader=reader, device=CPU, fingerprints=["edges", "layout"])
    edges, layout = probe_reliance(predictor, rows).values()
    assert (edges.intact, edges.masked, layout.intact, layout.masked) == (2, 0, 0, 3)
    assert (layout.intact_fraction, layout.masked_fraction) == (0, 1)


def test_segments_are_consecutive_and_longest_first():
    keys = [("a", 0), ("a", 1), ("a", 5), ("b", 8), ("b", 6), ("b", 7), ("", 0), ("", 1)]
    rows = [SimpleNamespace(sequence=sequence, position=position) for sequence, position in keys]
    assert [[row.position for row in segment] for segment in find_segments(rows, 9)] == [[6, 7, 8], [0, 1]]
    assert [len(segment) for segment in find_segments(rows, 4)] == [3]


def test_carried_memory_values(frames):
    def predict(batch, memory):
        log_error = 0.1 + (memory or 0)  # grows by 0.1 with each carried frame
        return make_output(batch["depth"].log() + log_error, log_error)

    reader, rows = frames
    rows = [row._replace(sequence="video", position=index) for index, row in enumerate(rows)]
    result = probe_carried_memory(SimpleNamespace(network=predict, reader=reader, device=CPU), rows, 3)
    assert (result.frames, result.flicker_reset, result.flicker_carried) == pytest.approx((2, 0, 0.1), abs=1e-5)
    assert result.abs_rel_reset == pytest.approx(math.expm1(0.1), rel=1e-4)
    assert result.abs_rel_carried == pytest.approx((math.expm1(0.2) + math.expm1(0.3)) / 2, rel=1e-4)
