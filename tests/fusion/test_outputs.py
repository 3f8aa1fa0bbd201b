"""Output naming, protection of foreign files, concurrent commands and a full disk."""

import errno
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
from PIL import Image

import thirdeye
from thirdeye.common.atomic_io import find_foreign_files
from thirdeye.common.errors import DiskFullError
from thirdeye.fusion.prediction import file_inference, output_writer
from thirdeye.pipeline.media.video import VideoFrame, open_video_writer


@pytest.fixture
def predict_command(trained_run):
    return lambda arguments: ("predict", arguments, "--run", trained_run)


@pytest.mark.parametrize("name", ["35.npy", "36.ply", "37.color.png", "38.depth.json"])
def test_predict_rejects_foreign_file_before_any_work(cli, predict_command, photos, read_files, name):
    Path("photos/test/depth", name).write_text("user data")
    original_files = read_files("photos")
    assert name in cli.fails(*predict_command("photos/test/images --out photos/test/depth --format npy,ply,color"))
    assert read_files("photos") == original_files


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("export --out o/a.onnx --run {run}", "a.onnx"),
        ("eval --out o --run {run}", "report.html"),
        ("eval --out o --run {run}", "scores.csv"),
        ("probe --out o --run {run}", "probe.json"),
        ("ablate --out o --cache {cache}", "ablation.csv"),
        ("cache show {cache} --out o/a.png", "a.png"),
        ("binocular study --small --out o", "report.html"),
    ],
)
def test_other_commands_reject_foreign_file(cli, trained_run, read_files, command, name):
    Path("o").mkdir(), Path("o", name).write_text("user data")
    original_files = read_files("o")
    assert "did not write" in cli.fails(command.format(run=trained_run, cache=trained_run.parent / "photos.zarr"))
    assert read_files("o") == original_files


def test_rerun_removes_outputs_that_contradict_metadata(cli, predict_command, photos):
    def run_predict(options):
        (metadata,) = cli.json(*predict_command(f"photos/test/images/35.png --out o {options}"))["inputs"]
        return metadata["png16_units_per_metre"], sorted(path.name for path in Path("o").glob("35*"))

    assert run_predict("--format png16 --depth-scale 256") == (256, ["35.depth.json", "35.depth.png"])
    assert run_predict("--format npy") == (256, ["35.depth.json", "35.depth.png", "35.npy"])
    assert run_predict("--format ply --focal 80") == (1000, ["35.depth.json", "35.ply"])


def test_output_name_follows_source_identity(cli, predict_command, write_frame):
    write_frame("a", "IMG_1", 1), write_frame("b", "IMG_1", 2)
    cli(*predict_command("a/images --out o --format npy"))
    original_content = Path("o/IMG_1.npy").read_bytes()
    Path("a").rename("renamed")
    cli(*predict_command("b/images --out o --format npy")), cli(*predict_command("renamed/images --out o --format npy"))
    assert sorted(path.name for path in Path("o").glob("*.npy")) == ["IMG_1.npy", "IMG_1.png.npy"]
    assert Path("o/IMG_1.npy").read_bytes() == original_content


def test_generated_files_are_not_inputs(cli, predict_command, write_frame):
    write_frame("seq", "frame-000000.color", 0, depth=False)
    for arguments in "seq --out .", ". --out depth2", ". --out depth3":
        results = cli.json(*predict_command(arguments))["inputs"]
        assert [Path(metadata["source"]).name for metadata in results] == ["frame-000000.color.png"]
    cli(*predict_command("seq/images --out seq/images")), cli(*predict_command("seq/images --out seq/depth"))
    result = cli.json("extract --dataset folder --root seq --preset none")
    assert (result["frames"], result["depth_ranges"]) == (1, {})


def test_png16_scale_fits_every_focal_length_in_call(cli, predict_command, photos):
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0xA405] = 900  # FocalLengthIn35mmFilm
    Image.open("photos/test/images/35.png").save("photos/test/images/far.jpg", exif=exif)
    result = cli(*predict_command("photos/test/images --out o --format npy,png16 --json"))
    assert {metadata["png16_units_per_metre"] for metadata in json.loads(result.stdout)["inputs"]} == {256}
    assert "256 units per metre" in result.stderr
    np.testing.assert_allclose(np.asarray(Image.open("o/far.depth.png")) / 256, np.load("o/far.npy"), atol=0.002)

    cli(*predict_command("photos/test/images --out o --format png16 --depth-scale 1000"))
    quantized, depth = np.asarray(Image.open("o/far.depth.png")), np.load("o/far.npy")
    assert (depth > 66).any() and not quantized[depth > 66].any() and quantized[depth < 65].all()


def test_prune_keeps_cue_versions_used_by_run(cli, cache):
    cli("train --steps 1 --cache", cache)
    original_scores = cli.json("eval")
    cli("extract --dataset folder --root photos --specialist edges=probes:Watched --specialist layout=none")
    assert cli("cache prune", cache).stdout.count("runs/photos needs") == 2
    assert cli.json("eval") == original_scores
    assert cli("cache prune --force", cache).stdout.count("Deleted") == 2


@pytest.fixture
def predict_concurrently(trained_run, monkeypatch):
    """Run one `predict` per (input, formats) pair into `out`. All assign their output names before any writes."""

    def run_calls(*calls):
        barrier, model = Barrier(len(calls), timeout=60), thirdeye.load(trained_run)

        def load_after_barrier(*_, **__):
            barrier.wait()
            return model

        def run_call(call):
            source, formats = call
            return list(file_inference.predict_files([Path(source)], Path("out"), trained_run, formats, None))

        monkeypatch.setattr(file_inference, "load_model", load_after_barrier)
        with ThreadPoolExecutor(len(calls)) as pool:
            return model, [metadata for results in pool.map(run_call, calls) for metadata in results]

    return run_calls


def test_concurrent_predicts_keep_results_of_equally_named_inputs(predict_concurrently, write_frame):
    for seed in range(9):
        write_frame("abc"[seed // 3], f"IMG_{seed % 3}", seed, depth=False)
    model, results = predict_concurrently(*((f"{name}/images", ["npy"]) for name in "abc"))
    assert len(results) == len(list(Path("out").glob("*.npy"))) == 9
    for metadata in results:
        np.testing.assert_allclose(np.load(metadata["files"][0]), model(metadata["source"]), rtol=1e-4)
    assert find_foreign_files(Path("out").iterdir()) == {Path("out/.thirdeye-outputs")}


def test_concurrent_predicts_keep_both_formats_of_one_input(predict_concurrently, write_frame):
    write_frame("a", "photo", 0, depth=False)
    predict_concurrently(("a/images", ["npy"]), ("a/images", ["png16"]))
    assert sorted(os.listdir("out")) == [".thirdeye-outputs", "photo.depth.json", "photo.depth.png", "photo.npy"]


def test_concurrent_predicts_do_not_replace_foreign_file_at_fallback_name(predict_concurrently, write_frame):
    write_frame("a", "photo", 0, depth=False), write_frame("b", "photo", 1, depth=False)
    Path("out").mkdir(), Path("out/photo.png.npy").write_text("user data")
    _, results = predict_concurrently(("a/images", ["npy"]), ("b/images", ["npy"]))
    assert {metadata["files"][0] for metadata in results} == {"out/photo.npy", "out/photo.png-2.npy"}
    assert Path("out/photo.png.npy").read_text() == "user data"


def test_full_disk_stops_predict_and_names_output(trained_run, write_frame, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_frame("a", "photo", 0, depth=False)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(DiskFullError) as raised:
        list(file_inference.predict_files([Path("a/images")], Path("out"), trained_run, ["npy"], None))
    assert raised.value.path == "out/photo.depth.json" and set(os.listdir("out")) <= {".thirdeye-outputs"}


def test_full_disk_during_video_encoding_names_output(cli, predict_command, monkeypatch):
    with Path("clip.mp4").open("wb") as file, open_video_writer(file, (32, 48), 10) as add_frame:
        for index in range(3):
            add_frame(VideoFrame(np.full((32, 48, 3), 50 + 50 * index, np.uint8), index / 10, 0.1))

    class FullFile(io.BytesIO):
        def write(self, content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(
        output_writer, "open_video_writer", lambda _, *arguments: open_video_writer(FullFile(), *arguments)
    )
    message = cli.fails(*predict_command("clip.mp4 --out out --format color"))
    assert "out/clip.color.mp4: No space left" in message and "clip.mp4" not in message
    assert sorted(os.listdir("out")) == [".thirdeye-outputs", "clip.depth.json"]
