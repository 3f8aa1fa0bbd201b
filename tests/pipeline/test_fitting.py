import numpy as np
import pytest
import torch

from thirdeye.pipeline import rendering
from thirdeye.pipeline.cache.cache import Cache
from thirdeye.pipeline.fitting.heads import fit_context_head, fit_variance_head
from thirdeye.pipeline.fitting.labels import derive_labels
from thirdeye.pipeline.fitting.samples import Sample, select_held_out_slots
from thirdeye.pipeline.fitting.score import _score_edges, _score_layout, _score_normals, compute_ause
from thirdeye.specialists.core.variance import HeadOutput
from thirdeye.specialists.dinov2.heads import ContextHead

INTRINSICS = (200.0, 200.0, 95.5, 63.5)
V, U = np.mgrid[:128, :192]
RAYS = np.stack([(U - 95.5) / 200, (V - 63.5) / 200, np.ones(U.shape)])


def subsample_depth(depth):
    """Simulate lidar: keep every third pixel of every fourth row of `depth`."""
    sparse_depth = np.zeros_like(depth)
    sparse_depth[::4, ::3] = depth[::4, ::3]
    return sparse_depth


@pytest.fixture
def step_depth():
    """Return a wall at 4 m with a rectangle of missing depth, behind a pillar at 2 m in columns 60 to 119."""
    depth = np.where((U >= 60) & (U < 120), 2, 4).astype(np.float32)
    depth[40:60, 140:160] = 0
    return depth


@pytest.mark.parametrize("sample_depth", [np.copy, subsample_depth])
@pytest.mark.parametrize("seed", range(3))
def test_slanted_plane_has_exact_normal_and_no_edges(seed, sample_depth):
    normal = np.append(np.random.default_rng(seed).uniform(-0.9, 0.9, 2), -1)
    normal /= np.linalg.norm(normal)
    depth = (-3 / np.tensordot(normal, RAYS, 1)).astype(np.float32)
    labels = derive_labels(sample_depth(depth), INTRINSICS)
    normals, valid_mask = labels["normals"]
    assert valid_mask.mean() > 0.9
    np.testing.assert_allclose(normals[:, valid_mask[0]].T - normal, 0, atol=1e-3)
    assert not labels["edges"].value.any()


def test_edge_is_nearer_pixel_of_step(step_depth):
    edges = derive_labels(step_depth, INTRINSICS)["edges"].value[0]
    assert np.array_equal(edges > 0, (U == 60) | (U == 119))


def test_missing_depth_has_no_edge_label(step_depth):
    assert not derive_labels(step_depth, INTRINSICS)["edges"].valid_mask[0, 50, 150]


def test_sparse_depth_edges_are_within_3_pixels(step_depth):
    _, edge_columns = derive_labels(subsample_depth(step_depth), INTRINSICS)["edges"].value[0].nonzero()
    assert len(edge_columns) > 200
    assert np.minimum(abs(edge_columns - 60), abs(edge_columns - 119)).max() <= 3


@pytest.mark.parametrize(("kind", "size"), [("room", (288, 384)), ("street", (192, 640))])
def test_derived_labels_match_rendered_labels(kind, size):
    frame_scores = []
    for seed in range(6):
        scene = rendering.build_scene(kind, seed)
        view = rendering.render(scene, scene.camera(0.5), size)
        labels = derive_labels(view.depth, view.intrinsics)
        normals, layout = (
            torch.nn.functional.avg_pool2d(torch.tensor(rendered).permute(2, 0, 1), 4).numpy()
            for rendered in (view.normals, view.layout)
        )
        frame_scores.append(
            _score_normals(normals, labels["normals"])
            | _score_layout(layout, labels["layout"])
            | _score_edges(view.edges[None], labels["edges"])
        )

    metrics = {metric for scores in frame_scores for metric in scores}
    means = {metric: np.mean([scores[metric] for scores in frame_scores if metric in scores]) for metric in metrics}
    print(kind, means)  # docs/results.md quotes these values
    assert means["mean_angle"] < 10
    assert means["median_angle"] < 2
    assert means["horizon_angle"] < 1
    assert means["ground_iou"] > 0.85
    assert means["f1"] > 0.75


@pytest.mark.slow
def test_variance_head_recovers_known_variance():
    torch.manual_seed(0)
    log_variances = torch.rand(8, 1, 40, 40) * 4 - 6
    valid_mask = torch.ones(1, 40, 40, dtype=torch.bool)
    samples = []
    for log_variance in log_variances:  # stored as `rgb`, which `predict_batch` returns as the features
        target = torch.randn_like(log_variance) * (log_variance / 2).exp()
        samples.append(Sample(log_variance, torch.ones(4), {"cue": (target, valid_mask)}))

    def predict_batch(batch):
        return HeadOutput(torch.zeros(len(batch), 1, 40, 40), torch.stack([sample.rgb for sample in batch]))

    head = fit_variance_head("cue", predict_batch, samples, torch.device("cpu"))
    assert (head(log_variances) - log_variances).abs().mean() < 0.1


def test_context_head_keeps_leading_principal_components():
    torch.manual_seed(0)
    features = torch.randn(4, 6, 30, 30) * torch.tensor([0.1, 5, 0.1, 2, 0.1, 0.1])[:, None, None] + 3
    head = ContextHead(6, 2)
    fit_context_head(head, features.split(1), [6])
    np.testing.assert_allclose(head.axes.abs(), torch.eye(6)[[1, 3]], atol=0.03)
    _, log_variance = head(features)
    assert log_variance.exp().mean() == pytest.approx(0.04 / 29.04, rel=0.05)  # discarded / total variance


def test_held_out_frames_are_complete_sequences(cli):
    cli("extract --dataset scenes --scenes 24 --size 16x16 --preset classical")
    rows = Cache.open("store/scenes.zarr").list_frames("train")
    held_out_slots = select_held_out_slots(rows)
    held_out_sequences = {row.sequence for row in rows if row.slot in held_out_slots}
    train_sequences = {row.sequence for row in rows if row.slot not in held_out_slots}
    assert len(held_out_slots) == 6
    assert held_out_sequences.isdisjoint(train_sequences)


@pytest.mark.parametrize(("variances", "expected"), [([0, 1], 0), ([0, 0], (2 - 1) / 2 / 2), ([1, 0], (3 - 1) / 2 / 2)])
def test_ause_matches_manual_calculation(variances, expected):
    assert compute_ause(np.array([1.0, 3.0]), np.array(variances)) == pytest.approx(expected)
