import annotationlib
import ast
import functools
import graphlib
import importlib.util
import inspect
import re
import tomllib
from pathlib import Path

import pytest

import thirdeye
from thirdeye.common import errors
from thirdeye.fusion.runs.run import Run

CHECKOUT = Path(__file__).parent.parent
LAYERS = "common", "specialists", "pipeline", "fusion", "commands"  # lowest first


def test_help_does_not_import_numerical_libraries(spawn_process):
    process = spawn_process("thirdeye", "extract --help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    output, imports = process.communicate()
    assert "--specialist" in output and not re.search(r"\b(torch|numpy|pydantic)\b", imports)


def test_library_error_prints_one_line(spawn_process):
    process = spawn_process("thirdeye", "predict photo.jpg --out depth --format jpeg2000")
    (message,) = process.communicate()[1].splitlines()
    assert process.returncode == 1 and "jpeg2000" in message


def test_every_public_name_resolves():
    assert all(getattr(thirdeye, name) for name in thirdeye.__all__)


def test_exported_functions_document_every_parameter():
    functions = list(filter(inspect.isfunction, (getattr(thirdeye, name) for name in thirdeye.__all__)))
    assert thirdeye.extract in functions
    for function in functions:
        for parameter in inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters:
            assert re.search(rf"`{parameter}`|^ +{parameter}: ", function.__doc__, re.MULTILINE), (function, parameter)


def test_dir_lists_public_names_and_error_types():
    public_names = {name for name in dir(thirdeye) if not name.startswith("_")}
    error_names = {
        name
        for name, value in vars(errors).items()
        if isinstance(value, type) and issubclass(value, errors.ThirdEyeError)
    }
    assert public_names == set(thirdeye.__all__) >= error_names | {"load", "train"}


def test_import_disables_telemetry_before_libraries_load(spawn_process, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY"), monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    Path("script.py").write_text(
        "import os, sys, thirdeye\n"
        "assert not {'onnxruntime', 'huggingface_hub'} & set(sys.modules)\n"
        "from huggingface_hub import constants\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], constants.HF_HUB_DISABLE_TELEMETRY)\n"
    )
    assert spawn_process("python", "script.py").communicate() == ("1 True\n", "")


def test_error_during_interpreter_shutdown_is_printed(spawn_process):
    Path("script.py").write_text("import atexit\natexit.register(lambda: 1 / 0)\nfrom thirdeye.cli import run\nrun()\n")
    assert "ZeroDivisionError" in spawn_process("python", "script.py --version").communicate()[1]


def get_module_name(path):
    module_path = path.relative_to(CHECKOUT).with_suffix("").parts
    return ".".join(("thirdeye", *module_path)).removesuffix(".__init__")


def list_source_files():
    package_files = [path for layer in LAYERS for path in sorted((CHECKOUT / layer).rglob("*.py"))]
    return [CHECKOUT / "__init__.py", CHECKOUT / "cli.py", *package_files]


@functools.cache
def list_imports(path):
    """Return the absolute name of everything that `path` imports, including inside functions."""
    package = ".".join(("thirdeye", *path.relative_to(CHECKOUT).parts[:-1]))
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return names


def test_layers_import_only_lower_layers():
    for index, layer in enumerate(LAYERS[:-1]):
        for path in (CHECKOUT / layer).rglob("*.py"):
            imported_layers = {name.split(".")[1] for name in list_imports(path) if name.startswith("thirdeye.")}
            assert imported_layers <= {*LAYERS[: index + 1], "__version__"}, path
            assert "thirdeye" not in list_imports(path), path


def test_modules_have_no_import_cycle():
    paths = {get_module_name(path): path for path in list_source_files()}
    graph = {}
    for module, path in paths.items():
        # The version is a constant. The imports beside it, in the top-level __init__.py, are only for type checkers.
        names = set(list_imports(path)) - {"thirdeye.__version__"}
        graph[module] = {name if name in paths else name.rpartition(".")[0] for name in names} & paths.keys()
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises CycleError, which lists the modules
    assert order.index("thirdeye.common.errors") < order.index("thirdeye.cli")


def test_pyproject_lists_every_package():
    listed = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {get_module_name(path.with_name("__init__.py")) for path in list_source_files()}


def test_fusion_imports_the_cache_only_through_its_package():
    private_module = re.compile(r"thirdeye\.pipeline\.(cache\.\w+\.|datasets)")
    for path in (CHECKOUT / "fusion").rglob("*.py"):
        if path.name != "text.py":  # imports result types for its annotations
            assert not any(map(private_module.match, list_imports(path))), path


def test_evaluation_does_not_import_reports():
    for path in (CHECKOUT / "fusion/evaluation").glob("*.py"):
        assert not any(".reports." in name for name in list_imports(path)), path


def test_python_api_accepts_a_recipe_and_returns_exported_types(cache):
    assert isinstance(thirdeye.extract("folder", "photos", max_depth=9), thirdeye.Extracted)
    recipe = thirdeye.Recipe(steps=5, model=thirdeye.ModelSettings(memory_slots=0))
    trained = thirdeye.train(cache, recipe=recipe, steps=1)
    assert isinstance(trained, thirdeye.Trained) and Run(trained.run).read_record().recipe == recipe.apply_changes(
        {"steps": 1}
    )
    result = thirdeye.evaluate(trained.run)
    assert isinstance(result, thirdeye.Evaluation) and result.scores[0].protocol.max_depth == 9


def read_example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.DOTALL)[1]


def test_manual_examples_run(cli):
    cli("extract --dataset scenes --scenes 4 --size 32x32 --preset classical")
    exec(read_example("cache.md", "python"), namespace := {})
    assert namespace["batch"]["normals"].shape[1:] == (3, 8, 8)
    Path("recipe.toml").write_text(read_example("training.md", "toml"))
    assert cli.json("train --cache store/scenes.zarr --recipe recipe.toml --steps 1")["steps"] == 1


@pytest.mark.parametrize(
    "command",
    ["eval --run a --run b", "cache show a --split val --split=test", "extract --dataset nyu --mirror --no-mirror"],
)
def test_repeated_option_is_rejected(cli, command):
    assert "more than once" in cli.fails(command)
