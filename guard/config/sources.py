"""Reads config from a mapping or a YAML, JSON or TOML file, and explains what is wrong with it."""

import difflib
import os
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from guard.config.schema import GuardConfig, Section
from guard.errors import ConfigError
from guard.system.paths import user_path
from guard.text.text_files import decode_text, without_preamble

ConfigSource = GuardConfig | Mapping[str, Any] | str | os.PathLike[str] | None

MAX_FILE_BYTES = 2**20
_MAX_DEPTH = 2


def load_config(*sources: ConfigSource) -> GuardConfig:
    """Validate the sources' keys, merged so that a later source wins."""
    keys = merge_keys(*map(read_keys, sources))
    try:
        return GuardConfig.model_validate(keys)
    except ValidationError as error:
        files = "".join(f" in {source}" for source in sources if isinstance(source, str | os.PathLike))
        raise ConfigError(f"bad config{files}: " + "; ".join(map(_explain, error.errors()))) from None


def read_keys(source: ConfigSource) -> dict[str, Any]:
    """The keys that a source sets, nested and in lower case. Their values are not yet validated."""
    if source is None:
        return {}
    if isinstance(source, GuardConfig):
        return source.model_dump(mode="json", exclude_unset=True)
    if isinstance(source, Mapping):
        return _nested(source)
    if isinstance(source, str | os.PathLike):
        return _nested(_read_file(user_path(source)))
    raise ConfigError(f"config should be a GuardConfig, a mapping or a path, not {type(source).__name__}")


def merge_keys(*layers: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both_sections = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge_keys(merged[key], value) if both_sections else value
    return merged


def _nested(keys: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    layers = []
    for key, value in keys.items():
        first, _, rest = str(key).strip().lower().replace("-", "_").partition(".")
        if rest:
            value = {rest: value}
        elif isinstance(value, Section):
            value = value.model_dump(mode="json", exclude_unset=True)
        elif value is None and first in ("checkpoint", "snapshot", "repro"):  # a heading with no keys
            value = {}
        is_section = isinstance(value, Mapping) and depth < _MAX_DEPTH
        layers.append({first: _nested(value, depth + 1) if is_section else value})
    paths = Counter(path for layer in layers for path in _paths(layer, _MAX_DEPTH - depth))
    if repeated := [path for path, count in paths.items() if count > 1]:
        raise ConfigError(f"the config key {repeated[0]!r} is set twice")
    return merge_keys(*layers)


def _paths(keys: Mapping[str, Any], depth: int) -> Iterator[str]:
    for key, value in keys.items():
        if isinstance(value, Mapping) and depth > 0:
            yield from (f"{key}.{path}" for path in _paths(value, depth - 1))
        else:
            yield key


def _read_file(path: Path) -> Mapping[Any, Any]:
    parsers: dict[str, Callable[[str], Any]]
    parsers = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json, ".toml": tomllib.loads}
    if path.suffix.lower() not in parsers:
        raise ConfigError(f"{path}: a config file ends in .yaml, .yml, .json or .toml")
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read config {path}: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than 1 MiB, the limit for a config file")
    try:
        text = without_preamble(decode_text(raw)).replace("\xa0", " ")  # as pasted from a web page
        keys = parsers[path.suffix.lower()](text) if text.strip() else None
    except RecursionError:
        raise ConfigError(f"cannot parse config {path}: it is nested too deeply") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot parse config {path}: {error}") from None
    if not isinstance(keys, Mapping | None):
        raise ConfigError(f"{path} should hold keys and values, not a {type(keys).__name__}")
    return keys or {}


def _once_each(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    keys: dict[Any, Any] = {}
    for key, value in pairs:
        if key in keys:
            raise ValueError(f"the key {key!r} is set twice")
        keys[key] = value
    return keys


def _parse_json(text: str) -> Any:
    import json5  # for comments and trailing commas

    try:
        return json5.loads(text, object_pairs_hook=_once_each)
    except ValueError as error:
        raise ValueError(str(error).replace("<string>:", "line ")) from None


class _StrictYaml(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if isinstance(node, yaml.MappingNode):  # a tag can call anything a mapping
            _once_each((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, TypeError, OverflowError):  # PyYAML trusts a tag such as !!bool
            kind = node.tag.rpartition(":")[2]
            raise ValueError(f"line {node.start_mark.line + 1}: {node.value!r:.60} is no {kind}") from None


def _parse_yaml(text: str) -> Any:
    indents = re.findall(r"^[ \t]+(?=[^\s#])", text, re.MULTILINE)
    if not any(" " in indent for indent in indents):  # YAML forbids tabs, but alone they are unambiguous
        text = re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), text, flags=re.MULTILINE)
    return yaml.load(text, _StrictYaml)


def _known_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from _known_keys(kind, f"{prefix}{name}.")


def _suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    misplaced = [choice for choice in choices if choice.rpartition(".")[2] == word.rpartition(".")[2]]
    nearest = misplaced or difflib.get_close_matches(word, choices, n=1, cutoff=0.5)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def _explain(error: ErrorDetails) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        return f"unknown key {key!r}{_suggestion(key, _known_keys(GuardConfig))}"
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    value = error["input"]
    if not isinstance(value, str | int | float | None) or (isinstance(value, int) and abs(value) > 1e60):
        return f"{key}: {problem}"
    choices = problem.split("'")[1::2] if error["type"] == "literal_error" else []
    return f"{key}: {problem}, not {value!r:.60}{_suggestion(str(value), choices)}"
