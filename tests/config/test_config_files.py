"""Config files as people write them."""

import json

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from guard.config import GuardConfig, load_config
from guard.errors import ConfigError

KEYS = {"mode": "halt", "checkpoint": {"every": 1000}}
YAML = "mode: halt\ncheckpoint:\n  every: 1000\n"


@pytest.fixture
def load(tmp_path):
    def load(suffix, content):
        path = tmp_path / f"guard.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path)

    return load


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("yaml", YAML),
        ("YML", "\ufeff" + YAML.replace("\n", "\r\n")),
        ("yaml", YAML.encode("utf-16")),
        ("yaml", f"# café\n{YAML}".encode("cp1252")),
        ("yaml", YAML.replace("  ", "\t")),
        ("yaml", YAML.replace(" ", "\xa0")),
        ("yaml", f"```yaml\n{YAML}```\n"),
        ("yaml", "Mode: HALT\ncheckpoint.every: 1e3\nsnapshot:\n"),
        ("json", json.dumps(KEYS)),
        ("json", '// ours\n{"mode": "halt", // why\n"checkpoint": {"every": 1000,},}'),
        ("toml", 'mode = "halt"\n[checkpoint]\nevery = 1_000\n'),
    ],
)
def test_ordinary_variations_give_the_same_config(load, suffix, content):
    assert load(suffix, content) == GuardConfig(**KEYS)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("yaml", "mode: halt\nmode: repair\n", "'mode' is set twice"),
        ("json", '{"mode": "halt", "mode": "repair"}', "'mode' is set twice"),
        ("yaml", "mode: halt\nMode: repair\n", "'mode' is set twice"),
        ("yaml", YAML + "checkpoint.every: 5\n", "'checkpoint.every' is set twice"),
        ("yaml", "every: 5\n", "did you mean 'checkpoint.every'"),
        ("yaml", "mode: hlat\n", "did you mean 'halt'"),
        ("yaml", "checkpoint:\n  keep: yes\n", "checkpoint.keep: should be a number"),
        ("yaml", "mode: !!python/name:os.getcwd\n", "cannot parse"),
        ("yaml", "- mode\n", "keys and values"),
        ("json", '// ours\n\n{"mode" 1}', "line 3"),
        ("json", '{"hang_timeout": NaN}', "finite"),
        ("ini", "", "ends in .yaml"),
        pytest.param("yaml", "#" * (2**20 + 1), "1 MiB", id="too large"),
    ],
)
def test_a_refusal_names_its_cause(load, suffix, content, message):
    with pytest.raises(ConfigError, match=message):
        load(suffix, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_name_keeps_its_letters_in_every_encoding(load, encoding):
    assert load("yaml", "pruning:\n  exclude: [tête]\n".encode(encoding)).pruning.exclude == ("tête",)


def test_a_character_escaped_in_two_halves_is_one(load):
    assert load("json", json.dumps({"pruning": {"exclude": "\U0001f680"}})).pruning.exclude == ("\U0001f680",)


def test_a_later_source_wins_key_by_key():
    config = load_config({"checkpoint": {"every": 5, "keep": 2}}, GuardConfig(**KEYS), None)
    assert (config.mode, config.checkpoint.every, config.checkpoint.keep) == ("halt", 1000, 2)


@settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('nan/,]}"\\#`*\t ', max_size=8), max_size=3))
def test_mending_a_file_never_touches_its_strings(load, patterns):
    keys = {"pruning": {"exclude": patterns}}
    assert load("json", json.dumps(keys)) == load("yaml", yaml.safe_dump(keys)) == load_config(keys)
