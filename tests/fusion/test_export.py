"""`export`, on a small run whose only specialist is an ONNX file with an old opset."""

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import thirdeye
from thirdeye.fusion.onnx_export.tensorrt import list_tensorrt_errors
from thirdeye.fusion.onnx_export.tracer import trace_module
from thirdeye.fusion.prediction.export import export_onnx
from thirdeye.fusion.prediction.masks import find_sky
from thirdeye.fusion.prediction.onnx_sky import find_sky_statically
from thirdeye.fusion.runs.run import Run

SMALL_RECIPE = thirdeye.Recipe(model=thirdeye.ModelSettings(v3_blocks=(1, 1), memory_slots=0))
LENS = thirdeye.Calibration(intrinsics=(60, 61, 36, 25), size=(50, 75), distortion=(-0.1, 0, 0, 0))


def write_onnx_specialist():
    """Write a convolution with external weights. It has no variance output, so it also runs on the mirrored image."""
    helper = onnx.helper
    kernel = np.random.default_rng(0).normal(0, 0.1, (1, 3, 19, 19)).astype(np.float32)
    nodes = [
        helper.make_node("Conv", ["image", "kernel"], ["depth"], pads=[9] * 4),  # names collide with the export's
        helper.make_node("Sigmoid", ["depth"], ["probabilities"]),
        helper.make_node(
            "ReduceMean", ["probabilities"], ["edges"], axes=[1], keepdims=0
        ),  # `axes` is an input from opset 18
    ]
    image_input = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, (1, 3, 16, 24))
    edges_output = helper.make_tensor_value_info("edges", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(
        nodes, "net", [image_input], [edges_output], [onnx.numpy_helper.from_array(kernel, "kernel")]
    )
    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(model, "net.onnx", save_as_external_data=True, location="net.bin")
    Path("net.toml").write_text('model = "net.onnx"\ncue = "edges"\ninput.size = [16, 24]\noutput.value = "edges"')


@pytest.fixture(scope="module")
def onnx_run(template, tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("onnx_run")):
        write_onnx_specialist()
        options = {"preset": "none", "specialists": {"edges": "net.toml"}, "depth_scale": 1000, "focal": 40}
        cache = thirdeye.extract("folder", template / "photos", **options).cache
        return Path(thirdeye.train(cache, "run", recipe=SMALL_RECIPE, steps=8).run).resolve()


@pytest.fixture(scope="module")
def fixed_camera_export(onnx_run):
    return export_onnx(onnx_run.with_name("fixed.onnx"), onnx_run, (50, 75), focal=60)


@pytest.fixture(scope="module")
def any_camera_export(onnx_run):
    return export_onnx(onnx_run.with_name("any.onnx"), onnx_run, (50, 75), half=True, any_camera=True)


@pytest.fixture(scope="module")
def sparse_export(onnx_run):
    return export_onnx(
        onnx_run.with_name("sparse.onnx"), onnx_run, camera=LENS, sparse_depth=12, uncertainty=True, sky=True
    )


@pytest.fixture(scope="module")
def sparse_session(sparse_export):
    return onnxruntime.InferenceSession(sparse_export.file)


@pytest.fixture
def rgb(template):
    return np.array(Image.open(template / "photos/test/images/35.png").resize((75, 50)))


def test_export_contains_no_local_path(any_camera_export, onnx_run):
    content, directory = Path(any_camera_export.file).read_bytes(), bytes(onnx_run.parent)
    assert directory not in content and directory.hex().encode() not in content and b"site-packages" not in content


def test_half_export_stores_each_weight_once_in_two_bytes(any_camera_export):
    onnx.checker.check_model(proto := onnx.load(any_camera_export.file))
    tensors = list(map(onnx.numpy_helper.to_array, proto.graph.initializer))
    assert sum(tensor.nbytes for tensor in tensors) < 2.1 * sum(tensor.size for tensor in tensors)
    assert [tensor.shape for tensor in tensors].count((1, 3, 19, 19)) == 1


def test_any_camera_export_matches_pytorch(any_camera_export, onnx_run, rgb):
    assert any_camera_export.inputs == ["image", "intrinsics"]
    session, model = onnxruntime.InferenceSession(any_camera_export.file), thirdeye.load(onnx_run)
    for intrinsics in (62.5, 62.5, 37, 24.5), (40, 44, 30, 28), (200, 200, 40, 20):
        (depth,) = session.run(None, {"image": rgb[None], "intrinsics": np.float32([intrinsics])})
        model.calibration = thirdeye.Calibration(intrinsics=intrinsics)
        np.testing.assert_allclose(depth[0], model(rgb), rtol=2e-3)


@pytest.mark.parametrize("name", ["fixed_camera_export", "any_camera_export", "sparse_export"])
def test_tensorrt_supports_every_node(request, name):
    assert list_tensorrt_errors(onnx.load(request.getfixturevalue(name).file)) == []


@pytest.mark.parametrize("point_count", [0, 5, 12])
def test_sparse_export_ignores_padding_rows(sparse_export, sparse_session, onnx_run, rgb, point_count):
    rows = np.zeros((1, 12, 3), np.float32)
    points = rows[0, :point_count] = np.random.default_rng(0).uniform((0, 0, 4), (74, 49, 6), (point_count, 3))
    outputs = sparse_session.run(None, {"image": rgb[None], "sparse_depth": rows})
    expected = thirdeye.load(onnx_run, camera=LENS).predict(rgb, sparse_depth=points)
    for name, actual in zip(sparse_export.outputs, outputs, strict=True):
        np.testing.assert_allclose(actual[0], getattr(expected, name), rtol=1e-2, err_msg=name, strict=True)


def test_metadata_describes_camera_unit_and_licence(sparse_session):
    metadata = sparse_session.get_modelmeta().custom_metadata_map
    assert [json.loads(metadata[key]) for key in ("input_size", "intrinsics", "distortion")] == [
        [50, 75],
        [60, 61, 36, 25],
        [-0.1, 0, 0, 0],
    ]
    assert metadata["unit"] == "metres" and "edges: not stated" in metadata["licence"]
    assert "Sparse depth fusion: fitted on NYU" in metadata["licence"]


def test_manual_example_runs(fixed_camera_export, onnx_run, rgb):
    shutil.copy(fixed_camera_export.file, "thirdeye.onnx")
    Image.fromarray(rgb).save("photo.jpg")
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    exec(example := re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], namespace := {})
    assert len([line for line in example.splitlines() if line]) <= 10
    np.testing.assert_allclose(namespace["depth"], thirdeye.load(onnx_run)("photo.jpg", 60), rtol=1e-3)


def predict_files(cli, run, *arguments):
    """Predict photo.png with `run`, and return its depth and metadata."""
    (metadata,) = cli.json("predict photo.png --out depth --format npy --run", Path(run), *arguments)["inputs"]
    return np.load(metadata["files"][0]), metadata


@pytest.mark.parametrize("camera_options", ["", "--focal 150", "--intrinsics 40,44,30,28"])
def test_predict_with_any_camera_file_matches_its_run(cli, any_camera_export, onnx_run, rgb, camera_options):
    Image.fromarray(rgb).save("photo.png")
    (actual, metadata), (expected, expected_metadata) = (
        predict_files(cli, run, camera_options) for run in (any_camera_export.file, onnx_run)
    )
    np.testing.assert_allclose(actual, expected, rtol=2e-3)
    assert metadata["intrinsics"] == pytest.approx(expected_metadata["intrinsics"])


def test_predict_scales_a_fixed_camera_to_the_focal_length(cli, fixed_camera_export, rgb):
    Image.fromarray(rgb).save("photo.png")
    depth, metadata = predict_files(cli, fixed_camera_export.file)
    assert (metadata["focal"], metadata["focal_source"]) == (60, "given")
    Image.fromarray(rgb.repeat(2, 0).repeat(2, 1)).save("photo.png")
    long_depth, _ = predict_files(cli, fixed_camera_export.file, "--focal 240")  # 120 px at the file's size
    assert long_depth.shape == (100, 150) and np.median(long_depth[::2, ::2] / depth) == pytest.approx(2, rel=0.01)


def test_predict_rejects_another_lens(cli, sparse_export, rgb):
    Image.fromarray(rgb).save("photo.png")
    Path("lens.yaml").write_text("{intrinsics: [120, 122, 36, 25], resolution: [75, 50], D: [-0.1, 0, 0, 0]}")
    assert "120 px" in cli.fails("predict photo.png --out depth --camera lens.yaml --run", Path(sparse_export.file))


def test_predict_passes_sparse_depth_to_the_file(cli, sparse_export, onnx_run, rgb):
    Image.fromarray(rgb).save("photo.png")
    sparse_depth = np.zeros((50, 75), np.float32)
    sparse_depth[10::15, 10::25] = 7
    np.save("points.npy", sparse_depth)
    actual, _ = predict_files(cli, sparse_export.file, "--sparse-depth points.npy")
    expected = thirdeye.load(onnx_run, camera=LENS).predict(rgb, sparse_depth=sparse_depth).depth
    np.testing.assert_allclose(actual, expected, rtol=1e-2)


@pytest.mark.parametrize(
    ("size", "options", "cause"),
    [
        ((50, 50), "", "--size 50x50"),
        ((75, 50), "--format uncertainty", "--uncertainty"),
        ((75, 50), "--format ply", "--sky"),
        ((75, 50), "--prior hf:a/b", "hf:a/b"),
        ((75, 50), "--device mps", "mps"),
    ],
)
def test_predict_rejects_what_the_file_cannot_do(cli, any_camera_export, rgb, size, options, cause):
    Image.fromarray(rgb).resize(size).save("photo.png")
    assert cause in cli.fails("predict photo.png --out depth --run", Path(any_camera_export.file), options)


def test_predict_rejects_a_foreign_onnx_file(cli, rgb):
    write_onnx_specialist()
    Image.fromarray(rgb).save("photo.png")
    assert "lacks ThirdEye's metadata" in cli.fails("predict photo.png --out depth --run net.onnx")


def test_predict_with_a_file_imports_no_torch(spawn_process, any_camera_export, rgb):
    Image.fromarray(rgb).save("photo.png")
    arguments = "predict photo.png --out depth --run", Path(any_camera_export.file)
    process = spawn_process("thirdeye", *arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    modules = {line.rpartition("|")[2].strip() for line in process.communicate()[1].splitlines()}
    assert process.returncode == 0 and "onnxruntime" in modules and "torch" not in modules


def test_static_sky_mask_matches_find_sky():
    depth = np.full((40, 60), 5, np.float32)
    depth[:10], depth[:30, 20:25], depth[25:30, 20:50] = 80, 75, 70  # the sky, a gap, and a bend at its end
    depth[35:, :10], depth[10:20, 40:] = 80, 60  # a disconnected window, and hills
    layout = np.zeros((3, 10, 15), np.float32)
    layout[1, :2] = 1
    expected = find_sky(depth, 80, layout, None)
    assert expected[27, 45] and not expected[37, 5] and not expected[15, 50]

    def compute_outputs(depth, layout):
        return {"sky": find_sky_statically(depth, torch.tensor([80.0]), layout, None)}

    inputs = {"depth": depth[None, None], "layout": layout[None]}
    proto = trace_module(compute_outputs, {name: torch.ones(values.shape) for name, values in inputs.items()})
    (actual,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)
    assert (actual[0, 0] == expected).all() and list_tensorrt_errors(proto) == []


def test_any_camera_rejects_uncalibrated_run(onnx_run):
    run = Run(shutil.copytree(onnx_run, "run"))
    camera = run.read_record().camera.model_copy(update={"calibrated": False})
    run.write_record(run.read_record().model_copy(update={"camera": camera}))
    with pytest.raises(thirdeye.ConfigurationError, match="assumed focal length"):
        export_onnx(Path("model.onnx"), run.directory, any_camera=True)


def test_sparse_point_count_is_limited(onnx_run):
    with pytest.raises(thirdeye.ConfigurationError, match="1 to 192"):
        export_onnx(Path("model.onnx"), onnx_run, sparse_depth=193)


def test_any_camera_excludes_focal(cli):
    assert "--any-camera excludes --focal" in cli.fails("export --run run --any-camera --focal 40")


@pytest.mark.parametrize("size", [(30_000, 40_000), (8, 12)])
def test_calibration_size_is_limited(size):
    camera = thirdeye.Calibration(intrinsics=(size[1], size[1], size[1] / 2, size[0] / 2), size=size)
    with pytest.raises(thirdeye.ConfigurationError, match=f"{size[0]}x{size[1]}"):
        export_onnx(Path("model.onnx"), Path("absent"), camera=camera)


def test_opencv_specialists_are_not_exported(cli, trained_run):
    assert "Cannot export" in cli.fails("export --run", trained_run)
    assert not Path("thirdeye.onnx").exists()


def test_training_camera_size_is_limited(trained_run):
    run = Run(shutil.copytree(trained_run, "run"))
    camera = run.read_record().camera.model_copy(update={"source_size": (4000, 6000)})
    run.write_record(run.read_record().model_copy(update={"camera": camera}))
    with pytest.raises(thirdeye.ConfigurationError, match="4000x6000"):
        export_onnx(Path("model.onnx"), run.directory)
