"""The README, the tutorial and the how-tos work as they are written, and the manual stays short.

A page's blocks run in order, in a folder that holds only `examples`. Its Python blocks share their variables.
In a `console` block, each line after a `$ command` has to be in that command's output, but for its numbers.
A comment on the line before a block, which the reader does not see, changes how it is run:

    <!-- not run: REASON -->    It is left out.
    <!-- file: NAME -->         It is saved for later commands.
    <!-- exits CODE -->         Its last command ends with that code.
    <!-- typed: TEXT -->        The text is typed at the debugger's prompt.

`python -m tests.test_manual PAGE ...` runs those pages, and writes their transcripts anew.
"""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from guard.config import load_config

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
HOW_TOS = sorted((DOCS / "how-to").glob("*.md"))
RUNNABLE = [ROOT / "README.md", DOCS / "tutorial.md", *HOW_TOS]
CONCEPTS = [DOCS / "how-it-works.md", DOCS / "guarantees.md"]
MOST_WORDS = 13_000
BLOCK = re.compile(r"^(?:<!-- (?P<note>[^\n]*) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.M | re.S)
SHOWN_FOLDER = "/home/you/training-guard"


def noted(block, keyword):
    """The rest of the block's comment, if it begins with the keyword."""
    note = block["note"] or ""
    return note.removeprefix(keyword).lstrip(": ") if note.startswith(keyword) else None


def with_free_ports(commands):
    """Moves the page's server to ports that no other test, and no real coordinator, is using."""
    for address in set(re.findall(r"127\.0\.0\.1:\d+", commands)):
        with socket.create_server(("127.0.0.1", 0)) as server:
            commands = commands.replace(address, f"127.0.0.1:{server.getsockname()[1]}")
    return commands


def shell(commands, block):
    """Runs commands as a user would type them, ends what they left running, and returns their output."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", "COLUMNS": "110"}
    typed = noted(block, "typed")
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            ["bash", "-ec", with_free_ports(commands)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            text=True,
            start_new_session=True,
        )
        try:
            process.communicate(f"{typed}\ncontinue\n" if typed else "")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
        log.seek(0)
        output = log.read().replace(str(Path.cwd()), SHOWN_FOLDER)
    assert process.returncode == int(noted(block, "exits") or 0), f"{commands}\n{output}"
    assert "Traceback" not in output and "*** " not in output, output  # pdb marks its errors with stars
    return output


def run_page(page):
    """Runs a page's blocks in the current folder, and yields each `console` block with its transcript."""
    shutil.copytree(ROOT / "examples", "examples")
    variables = {"__name__": "__main__"}
    for block in BLOCK.finditer(page.read_text()):
        language, code = block["language"], block["code"]
        if noted(block, "not run"):
            continue
        if name := noted(block, "file"):
            Path(name).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), variables)
        elif language == "sh":
            shell(code, block)
        elif language == "console":
            commands = re.findall(r"^\$ (.*)", code, re.M)
            yield block, "".join(f"$ {command}\n{shell(command, block)}" for command in commands)
        else:
            assert language == "yaml", f"nothing runs this block:\n{code}"
            if "\njob:" not in code:  # tests/deploy renders the chart's values
                Path("guard.yaml").write_text(code)
                load_config("guard.yaml")


def wording(text):
    """The text without what varies between machines: numbers, units of time, and where lines break."""
    return " ".join(re.sub(r"\d[\d.,]*(e[+-]\d+)?( (ms|s|min)\b)?", "#", text).split())


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch):
    if all(
        noted(block, "not run") or block["language"] == "yaml" for block in BLOCK.finditer(page.read_text())
    ):
        pytest.skip("all of its commands need a cluster")
    monkeypatch.chdir(tmp_path)
    for block, transcript in run_page(page):
        for line in block["code"].splitlines():
            is_an_omission = line == "..."
            assert is_an_omission or wording(line) in wording(transcript), f"{line}\nis not in\n{transcript}"


def test_the_manual_is_short():
    pages = [DOCS / "tutorial.md", *HOW_TOS, DOCS / "runbook.md", *CONCEPTS]
    assert sum(len(page.read_text().split()) for page in pages) <= MOST_WORDS


def retake_transcripts(page):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        transcripts = list(run_page(page))
    text = page.read_text()
    for block, transcript in reversed(transcripts):
        lines = "".join(f"{line.rstrip()}\n" for line in transcript.splitlines())
        text = text[: block.start("code")] + lines + text[block.end("code") :]
    page.write_text(text)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        retake_transcripts(Path(name).resolve())
