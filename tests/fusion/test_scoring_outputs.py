import os
import shutil
from pathlib import Path

import pytest

import thirdeye
from thirdeye.common.errors import OutputError
from thirdeye.fusion.evaluation import metrics
from thirdeye.fusion.evaluation.benchmark import Benchmark
from thirdeye.fusion.evaluation.predictors import RunPredictor
from thirdeye.fusion.runs.run import Run
from thirdeye.fusion.studies.trials import TrialScorer
from thirdeye.pipeline.cache import Cache


@pytest.fixture
def run(trained_run):
    return shutil.copytree(trained_run, Path("runs/a"), ignore=shutil.ignore_patterns("eval", "probe", ".lock"))


def patch_scoring_to_fail(monkeypatch):
    monkeypatch.setattr(Benchmark, "score", lambda *_: pytest.fail("scored before the outputs were checked"))


def test_eval_replaces_its_scores_until_they_are_edited(run, monkeypatch):
    thirdeye.evaluate(run)
    path = thirdeye.evaluate(run).out / "scores.csv"
    path.write_text(edited := path.read_text() + "my note\n")
    patch_scoring_to_fail(monkeypatch)
    with pytest.raises(OutputError, match=r"scores\.csv"):
        thirdeye.evaluate(run)
    assert path.read_text() == edited


@pytest.mark.parametrize(
    ("command", "path"),
    [
        ("eval --run runs/a", "runs/a/eval/photos-test/report.html"),
        ("eval --predictions p", "runs/predictions/p/photos-test/scores.csv"),
        ("probe --run runs/a", "runs/a/probe/photos-test/probe.json"),
        ("compare runs/a photos --out tables", "tables/comparison.tex"),
        *(("ablate", f"runs/ablate-photos/ablation.{suffix}") for suffix in ("csv", "png", "md", "tex", "html")),
    ],
)
def test_a_foreign_file_is_reported_before_any_work(cli, cache, run, read_files, monkeypatch, command, path):
    Path(path).parent.mkdir(parents=True)
    Path(path).write_text("my file")
    stored_files = read_files(".")
    patch_scoring_to_fail(monkeypatch)
    assert path in cli.fails(command, "--cache", cache)
    assert read_files(".") == stored_files


def test_ablate_checks_every_arms_directory_before_training(cli, cache):
    Path("runs/ablate-photos/no-memory/seed-0/notes").mkdir(parents=True)
    assert "no-memory/seed-0" in cli.fails("ablate --cache", cache)
    assert not Path("runs/ablate-photos/full").exists()


def test_a_read_only_run_is_scored_into_another_directory(run, read_files, monkeypatch):
    stored_files, access = read_files(run), os.access
    # File modes do not restrict the superuser, so the permission check is replaced.
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != run.absolute() and access(path, mode))
    assert thirdeye.evaluate(run).out.is_relative_to("runs/predictions")
    with pytest.raises(OutputError, match="runs/a"):
        thirdeye.evaluate(run, out=run / "scores")
    assert read_files(run) == stored_files


def test_a_new_depth_metric_invalidates_the_ablation_score_cache(run, cache, monkeypatch):
    benchmark = Benchmark.from_cache(Cache.open(cache), "test")
    (expected,) = benchmark.score(RunPredictor.from_run(Run(run), benchmark.cache, benchmark.rows))
    TrialScorer(benchmark).save_score(Run(run), "cpu")
    assert TrialScorer(benchmark).load_score(Run(run)).means == pytest.approx(expected.means)
    assert len(list(run.glob("scores-*.json"))) == 1
    monkeypatch.setitem(metrics.METRIC_LABELS, "new_metric", "new")
    assert TrialScorer(benchmark).load_score(Run(run)) is None
    TrialScorer(benchmark).save_score(Run(run), "cpu")
    assert len(list(run.glob("scores-*.json"))) == 2
