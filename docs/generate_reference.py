"""Generate docs/cli.md and docs/api.md from the code. With --check, exit with an error if either is out of date."""

import argparse
import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click
import griffe

import thirdeye
from thirdeye.cli import main as root_command

DOCS_DIRECTORY = Path(__file__).parent
GENERATED_NOTICE = "<!-- Generated from the code by `make reference`. Edit the help texts and docstrings instead. -->"
MAX_LINE_LENGTH = 100
# The methods and properties that belong to the API. Other members of the exported classes are internal.
PUBLIC_MEMBERS = {
    "Cue": "grid",
    "CustomDataset": "list_samples read_image read_depth",
    "DepthModel": "__call__ predict predict_all video",
    "Images": "size shared",
    "Prediction": "depth uncertainty intrinsics sky surface points color save",
    "Score": "means intervals coverage",
    "Specialist": "__call__ load identity",
}
SECTION_HEADERS = {"parameters": "Parameter", "attributes": "Attribute", "raises": "Raises"}


def escape_markdown(text: str) -> str:
    """Return `text` with the characters that Markdown would interpret escaped, except inside code spans."""
    segments = re.split(r"(`[^`]*`)", text)
    segments[::2] = [segment.replace("*", r"\*").replace("<", "&lt;") for segment in segments[::2]]
    return "".join(segments)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table of `rows` under `header`. Line breaks in a cell become spaces."""

    def format_cell(text: str) -> str:
        text = " ".join(text.split())
        # GitHub and MkDocs disagree about an escaped pipe in a code span, so split the span instead.
        return re.sub(r"`[^`]*`", lambda span: span[0].replace("|", "`|`"), text).replace("|", r"\|")

    lines = [f"| {' | '.join(map(format_cell, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def iterate_contexts(context: click.Context) -> Iterator[click.Context]:
    """Yield a context for each leaf command at or below `context`."""
    if not isinstance(context.command, click.Group):
        yield context
        return
    for name, command in sorted(context.command.commands.items()):
        yield from iterate_contexts(click.Context(command, context, name))


def format_command(context: click.Context) -> Iterator[str]:
    """Yield the Markdown blocks that describe the command of `context`."""
    command = context.command
    yield f"## {context.command_path}"
    yield escape_markdown(inspect.cleandoc(command.help).replace("\b\n", ""))
    yield f"```text\n{context.command_path} {' '.join(command.collect_usage_pieces(context))}\n```"
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    records = filter(None, (option.get_help_record(context) for option in options))
    if rows := [(f"`{flags}`", escape_markdown(description)) for flags, description in records]:
        yield format_table(["Option", "Description"], rows)


def format_cli_reference() -> Iterator[str]:
    """Yield the Markdown blocks of docs/cli.md."""
    contexts = list(iterate_contexts(click.Context(root_command, info_name="thirdeye")))
    yield "# CLI reference"
    yield "Every command takes `-h` or `--help`, and `thirdeye --version` prints the version."
    rows = []
    for context in contexts:
        link = f"[`{context.command_path}`](#{context.command_path.replace(' ', '-')})"
        rows.append((link, escape_markdown(context.command.get_short_help_str(limit=200))))
    yield format_table(["Command", "Description"], rows)
    for context in contexts:
        yield from format_command(context)


def format_signature(name: str, function: object) -> str:
    """Return the signature of `function` as its source spells it, under `name` and without `self`."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    definition.args.args = [argument for argument in definition.args.args if argument.arg != "self"]
    returns = "" if definition.name == "__init__" else f" -> {ast.unparse(definition.returns)}"
    # Split at the commas between parameters: those outside brackets.
    parameters = re.split(r", (?![^\[\]()]*[\])])(?=\*|/|\w+:)", ast.unparse(definition.args))
    parameters = [parameter.replace("=", " = ", 1) for parameter in parameters]
    signature = f"{name}({', '.join(parameters)}){returns}"
    if len(signature) > MAX_LINE_LENGTH:
        signature = "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){returns}"])
    return signature


def get_package_bases(cls: type) -> list[type]:
    """Return `cls` and those of its base classes that ThirdEye defines, the most basic first."""
    return [base for base in reversed(cls.__mro__) if base.__module__.startswith("thirdeye.")]


def format_class_declaration(cls: type) -> str:
    """Return the declaration of `cls`: its public fields with their defaults and comments, or else its constructor."""
    field_lines = []
    for base in get_package_bases(cls):
        source = inspect.getsource(base)
        for node in ast.parse(source).body[0].body:
            if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
                field_lines += source.splitlines()[node.lineno - 1 : node.end_lineno]
    if "__init__" in vars(cls) and "def __init__" in inspect.getsource(cls):
        return format_signature(f"class thirdeye.{cls.__name__}", cls.__init__)
    bases = f"({cls.__base__.__name__})" if issubclass(cls, Exception) else ""
    return "\n".join([f"class thirdeye.{cls.__name__}{bases}{':' if field_lines else ''}", *field_lines])


def format_docstring(value: object) -> Iterator[str]:
    """Yield the Markdown blocks of the Google-style docstring of `value`."""
    docstring = griffe.Docstring(value.__doc__ or "")
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    for section in docstring.parse("google", **options):
        kind = section.kind.value
        if kind in SECTION_HEADERS:
            rows = []
            for item in section.value:
                name = item.annotation if kind == "raises" else item.name
                rows.append((f"`{name}`", escape_markdown(item.description)))
            yield format_table([SECTION_HEADERS[kind], "Description"], rows)
        elif kind in ("returns", "yields"):
            (item,) = section.value
            description = f"{item.annotation}: {item.description}" if item.annotation else item.description
            yield f"**{kind.capitalize()}:** {escape_markdown(description)}"
        elif kind == "text":
            yield escape_markdown(section.value)
        else:
            raise ValueError(f"The docstring of {value!r} has a section of the unsupported kind {kind!r}.")


def format_export(name: str) -> Iterator[str]:
    """Yield the Markdown blocks that describe `name`, a function or class that `thirdeye` exports."""
    value = getattr(thirdeye, name)
    if inspect.isclass(value):
        declaration = format_class_declaration(value)
    else:
        declaration = format_signature(f"thirdeye.{name}", value)
    yield f"### {name}"
    yield f"```python\n{declaration}\n```"
    yield from format_docstring(value)
    for member_name in PUBLIC_MEMBERS.get(name, "").split():
        member = getattr(value, member_name)
        yield f"#### `{name}.{member_name}`"
        if inspect.isfunction(member):
            yield f"```python\n{format_signature(member_name, member)}\n```"
        yield from format_docstring(member)


def format_api_reference() -> Iterator[str]:
    """Yield the Markdown blocks of docs/api.md."""
    groups = {"Functions": [], "Classes": [], "Exceptions": []}
    constant_rows = []
    for name in sorted(thirdeye.__all__):
        value = getattr(thirdeye, name)
        if inspect.isclass(value):
            groups["Exceptions" if issubclass(value, Exception) else "Classes"].append(name)
        elif inspect.isfunction(value):
            groups["Functions"].append(name)
        else:
            constant_rows.append((f"`{name}`", f"`{value.name}`", str(value.channels), value.description))
    yield "# API reference"
    yield "These are the names that `import thirdeye` provides. [Rendered scenes](scenes.md) describes the renderer's."
    index_rows = [
        (title, ", ".join(f"[`{name}`](#{name.lower()})" for name in names)) for title, names in groups.items()
    ]
    yield format_table(["Kind", "Names"], index_rows)
    for title, names in groups.items():
        yield f"## {title}"
        for name in names:
            yield from format_export(name)
    yield "## Cue declarations"
    yield "Each is a [`Cue`](#cue) for a specialist's `cue` attribute."
    yield format_table(["Constant", "Cue", "Channels", "Description"], constant_rows)


def main() -> None:
    """Write both pages or, with --check, compare them with the code."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="Write nothing, and fail if a page is out of date.")
    check_only = parser.parse_args().check
    for filename, blocks in ("cli.md", format_cli_reference()), ("api.md", format_api_reference()):
        path = DOCS_DIRECTORY / filename
        content = "\n\n".join([GENERATED_NOTICE, *filter(None, blocks)]) + "\n"
        if not check_only:
            path.write_text(content, "utf-8")
        elif path.read_text("utf-8") != content:
            sys.exit(f"docs/{filename} is out of date. Run `make reference`.")


if __name__ == "__main__":
    main()
