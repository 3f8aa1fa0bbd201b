"""The configuration objects behind `extract`, and the dataset survey that precedes `finetune`."""

import inspect
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from thirdeye.common.errors import ConfigurationError
from thirdeye.common.log_context import suppress_log_records
from thirdeye.common.progress import log
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.extraction import extract
from thirdeye.pipeline.extraction.config import DatasetArguments, DatasetKeywords, resolve_dataset_options
from thirdeye.pipeline.extraction.cue_versions import resolve_cue_versions
from thirdeye.pipeline.extraction.dataset_loading import survey_dataset


@pytest.fixture
def log_messages(monkeypatch):
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    return messages


def test_every_keyword_reaches_the_config(monkeypatch):
    *names, _ = inspect.signature(extract.extract).parameters
    keywords = {name: f"value of {name}" for name in (*names, *DatasetKeywords.__optional_keys__)}
    monkeypatch.setattr(extract, "run_extraction", lambda config: config)
    assert extract.extract(**keywords).to_keywords() == keywords


def test_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="'depth_scael'"):
        extract.extract("folder", depth_scael=1000)


def test_every_stored_option_has_an_argument():
    assert DatasetArguments.__optional_keys__ == DatasetOptions.model_fields.keys()


def test_omitted_arguments_keep_the_stored_options():
    cached_options = DatasetOptions(root=Path.cwd(), depth_scale=1000, max_depth=5)
    options = resolve_dataset_options({"max_depth": 8}, "folder", cached_options)
    assert (options.root, options.depth_scale, options.max_depth) == (Path.cwd(), 1000, 8)


def test_invalid_argument_is_named_with_its_value():
    with pytest.raises(ConfigurationError, match=r"`depth_scale`.*-3"):
        resolve_dataset_options({"depth_scale": -3}, "folder", DatasetOptions())


@pytest.mark.parametrize(("specialists", "weights"), [({"egdes": "none"}, {}), ({}, {"egdes": "weights.pt"})])
def test_unknown_cue_is_rejected(specialists, weights):
    with pytest.raises(ConfigurationError, match="'egdes'"):
        resolve_cue_versions(None, "classical", specialists, weights)


def test_survey_leaves_reader_warnings_to_extract(write_frame, log_messages):
    write_frame("photos", "00", 0)
    Path("train.txt").write_text("00.png\nabsent.png\n")
    options = {"root": "photos", "depth_scale": 1000, "split_files": ["train.txt"]}
    assert survey_dataset("folder", DatasetArguments(**options), "photos.zarr").split_counts.total() == 1
    assert log_messages == []
    extract.extract("folder", preset="none", dry_run=True, **options)
    assert sum("absent" in message for message in log_messages) == 1


def test_log_suppression_does_not_affect_other_threads(log_messages):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(log.warning, "before").result()
        with suppress_log_records():
            log.warning("suppressed")
            executor.submit(log.warning, "other thread").result()
    log.warning("after")
    assert log_messages == ["before", "other thread", "after"]
