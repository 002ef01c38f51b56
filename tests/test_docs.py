"""The manual says what the code does."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from guard.config import GuardConfig, load_config, schema

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_every_config_key_is_documented():
    sections = {name: getattr(schema, f"{name.title()}Config", None) for name in GuardConfig.model_fields}
    keys = {name for name, section in sections.items() if section is None}
    keys |= {f"{name}.{key}" for name, section in sections.items() if section for key in section.model_fields}
    assert set(re.findall(r"^\| `(.*?)`", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)) == keys


def test_the_sample_config_loads(tmp_path):
    (tmp_path / "guard.yaml").write_text(first_block("configuration.md", "yaml"))
    assert load_config(tmp_path / "guard.yaml").lr_factor == 0.5


def test_the_first_script_skips_its_bad_batch_in_each_epoch(tmp_path):
    script = first_block("getting-started.md", "python")
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 57), result.stderr
    assert result.stderr.count("Skipped the batch") == 3
