"""Writes the parts of docs/reference that come from the code. With --check it only compares.

Each of those pages begins with text that is kept by hand. Everything below its marker is replaced.
"""

import argparse
import ast
import inspect
import itertools
import sys
import tempfile
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any

import grpc
import typer
from prometheus_client.core import Metric
from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo

import guard
from guard.cli.app import build_app
from guard.config import GuardConfig
from guard.coordinator.core import Coordinator
from guard.coordinator.journal import Journal
from guard.coordinator.metrics import Metrics
from guard.records import Action, Kind, Phase, Worker
from guard.runs.run_folder import RunRecord
from guard.wire.messages import RegisterRequest

REFERENCE = Path(__file__).parent / "reference"
MARKER = "<!-- The rest is made by docs/generate.py -->\n"

Blocks = Iterator[str]
"""Headings, paragraphs and tables of Markdown."""


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = []
    for row in (headings, ["---"] * len(headings), *rows):
        cells = [" ".join(cell.split()).replace("|", "\\|") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def definition(value: Any) -> Any:
    """Return the syntax tree of a class or function. Unlike `inspect`, it has the attributes' docstrings."""
    return ast.parse(inspect.getsource(value)).body[0]


def attribute_docstrings(cls: type) -> dict[str, str]:
    docstrings = {}
    for statement, following in itertools.pairwise(definition(cls).body):
        match statement, following:
            case (
                ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]),
                ast.Expr(ast.Constant(str(text))),
            ):
                docstrings[name] = text
    return docstrings


def signature(name: str, function: Callable[..., Any]) -> str:
    """Leave the annotations out, since their text depends on the versions of Python and torch."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def function_section(level: str, name: str, function: Callable[..., Any]) -> Blocks:
    yield f"{level} {name}"
    yield signature(name, function)
    yield inspect.getdoc(function) or ""


def class_section(name: str, cls: type, instance: str) -> Blocks:
    yield f"## {name}"
    yield inspect.getdoc(cls) or ""
    members = {key: member for key, member in vars(cls).items() if not key.startswith("_")}
    attributes = attribute_docstrings(cls)
    attributes |= {
        key: member.__doc__ or "" for key, member in members.items() if isinstance(member, property)
    }
    if attributes:
        yield table(["Attribute", "Meaning"], [(f"`{key}`", text) for key, text in attributes.items()])
    for key, member in members.items():
        if inspect.isfunction(member):
            yield from function_section("###", f"{instance}.{key}", member)


def api() -> Blocks:
    public = {f"guard.{name}": getattr(guard, name) for name in guard.__all__}
    del public["guard.GuardConfig"]  # it has a page of its own
    functions = {name: value for name, value in public.items() if inspect.isfunction(value)}
    classes = {name: value for name, value in public.items() if inspect.isclass(value)}
    errors = {name: cls for name, cls in classes.items() if issubclass(cls, Exception)}
    for name, function in functions.items():
        yield from function_section("##", name, function)
    for name, cls in classes.items():
        if name not in errors:
            yield from class_section(name, cls, instance="run" if cls is guard.Run else cls.__name__)
    report = typing.get_type_hints(guard.load)["return"]
    yield from class_section("The report of guard.load", report, instance="report")
    yield "## Exceptions"
    rows = [(f"`{name}`", f"`{cls.__base__.__name__}`", cls.__doc__ or "") for name, cls in errors.items()]
    yield table(["Exception", "Is a", "Meaning"], rows)


def spelling(parameter: Any) -> str:
    """Spell an option or an argument. Typer's own spelling changes from release to release."""
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name.upper())
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return names
    last_word = parameter.name.rpartition("_")[2]
    return f"{names} {parameter.metavar or last_word.upper()}"


def option_default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    if parameter.default is True:
        return "on"
    return f"`{parameter.default}`" if parameter.default else ""


def commands() -> Blocks:
    group: Any = typer.main.get_command(build_app())
    for name, command in group.commands.items():
        arguments = [spelling(each) for each in command.params if each.param_type_name == "argument"]
        yield f"## guard {name}"
        yield f"`{' '.join(['guard', name, '[OPTIONS]', *arguments])}`"
        yield command.help
        rows = [(f"`{spelling(each)}`", option_default(each), each.help or "") for each in command.params]
        yield table(["Option or argument", "Default", "Meaning"], rows)


def types_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from types_in(argument)


def section_of(field: FieldInfo) -> type[BaseModel] | None:
    for option in typing.get_args(field.annotation) or [field.annotation]:
        if isinstance(option, type) and issubclass(option, BaseModel):
            return option
    return None


def key_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, ()):
        return "unset"
    if isinstance(field.default, ByteSize):
        return f"`{field.default.human_readable()}`"
    return f"`{field.default:g}`" if isinstance(field.default, float) else f"`{str(field.default).lower()}`"


def key_meaning(field: FieldInfo) -> str:
    literals = [each for each in types_in(field.annotation) if typing.get_origin(each) is typing.Literal]
    choices = [f"`{choice}`" for literal in literals for choice in typing.get_args(literal)]
    return f"{field.description} Choices: {', '.join(choices)}." if choices else field.description or ""


def keys_table(model: type[BaseModel], prefix: str) -> str:
    fields = {name: field for name, field in model.model_fields.items() if section_of(field) is None}
    rows = [(f"`{prefix}{name}`", key_default(field), key_meaning(field)) for name, field in fields.items()]
    return table(["Key", "Default", "Meaning"], rows)


def configuration() -> Blocks:
    yield "## General"
    yield keys_table(GuardConfig, prefix="")
    for name, field in GuardConfig.model_fields.items():
        section = section_of(field)
        if section is not None:
            yield f"## {name}"
            yield inspect.getdoc(section) or ""
            yield keys_table(section, prefix=f"{name}.")


def enum_section(enum: type[StrEnum], meaning: str) -> Blocks:
    docstrings = attribute_docstrings(enum)
    yield f"## {enum.__name__}s"
    yield inspect.getdoc(enum) or ""
    yield table([enum.__name__, meaning], [(f"`{member}`", docstrings[member.name]) for member in enum])


def incident_kinds() -> Blocks:
    yield from enum_section(Kind, "What it means, and what to do")
    yield from enum_section(Action, "What was done")
    yield from enum_section(Phase, "Where the value was made")


def scraped_families() -> list[Metric]:
    """Scrape a coordinator with one run and one answered call, since only samples show their labels."""
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(Path(folder))
        coordinator = Coordinator(journal)
        worker = Worker(run="run", run_id="id", job="id", attempt=0, rank=0, world_size=1, host="", pid=1)
        coordinator.register(RegisterRequest(worker=worker, config_json="{}", record=RunRecord(run_id="id")))
        collector = Metrics(coordinator, journal_writable=lambda: True, webhook_failures=lambda: 0)
        collector.observe("Register", grpc.StatusCode.OK, 0.0)
        families = collector.collect()
        journal.close()
    return families


def metrics() -> Blocks:
    of_runs: list[Sequence[str]] = []
    of_the_server: list[Sequence[str]] = []
    for family in scraped_families():
        # Only a run can lack a value, as for its loss before the first step.
        labels = family.samples[0].labels if family.samples else {"run": ""}
        name = f"{family.name}_total" if family.type == "counter" else family.name
        further_labels = ", ".join(f"`{label}`" for label in labels if label not in ("run", "le"))
        rows = of_runs if "run" in labels else of_the_server
        rows.append((f"`{name}`", family.type, further_labels, family.documentation))
    yield "## Metrics of a run"
    yield table(["Metric", "Type", "Labels beside `run`", "Meaning"], of_runs)
    yield "## Metrics of the coordinator"
    yield table(["Metric", "Type", "Labels", "Meaning"], of_the_server)


PAGES: dict[str, Callable[[], Blocks]] = {
    "api.md": api,
    "commands.md": commands,
    "configuration.md": configuration,
    "incident-kinds.md": incident_kinds,
    "metrics.md": metrics,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="Change nothing, and fail if a page is stale.")
    is_check = parser.parse_args().check
    stale = []
    for name, blocks in PAGES.items():
        page = REFERENCE / name
        present = page.read_text(encoding="utf-8")
        introduction = present.partition(MARKER)[0]
        wanted = introduction + MARKER + "\n" + "\n\n".join(blocks()) + "\n"
        if wanted != present:
            stale.append(name)
        if not is_check:
            page.write_text(wanted, encoding="utf-8")
    if is_check and stale:
        sys.exit(f"Out of date: {', '.join(stale)}. Run `python docs/generate.py`.")


if __name__ == "__main__":
    main()
