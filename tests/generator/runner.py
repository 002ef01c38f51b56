"""Runs a program in one of its forms, in a folder of its own."""

import json
import os
import subprocess
import sys
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Self

from tests.generator.outcome import Outcome
from tests.generator.program import Program
from tests.generator.source import config_of, plain_source, ported_source

_HERE = Path(__file__).parent
_ENVIRONMENT = {"GUARD_BARRIER": "open", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


class Form(StrEnum):
    PLAIN = "plain"
    HEALTHY = "healthy"
    """The plain script, without its fault."""
    EXEC = "exec"
    WATCH = "watch"
    REFERENCE = "reference"
    """The port, with a plain loop in the place of the guard."""


class Runner:
    """Owns one warm process, and so makes one run at a time. Use it in a `with` statement."""

    def __init__(self) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("GUARD_")}
        self._environment = inherited | _ENVIRONMENT
        self._warm = subprocess.Popen(
            [sys.executable, "-m", "tests.generator.warm"],
            cwd=_HERE.parents[1],
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._warm.communicate()

    def run(
        self,
        program: Program,
        form: Form,
        parent: Path,
        *,
        dies: bool = False,
        skips: dict[str, list[int]] | None = None,
        rate_factor: float = 1.0,
        is_forked: bool = True,
    ) -> Outcome:
        """With `dies`, a first start ends where the program says, and a second one follows it."""
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{form}-", dir=parent)).absolute()
        (folder / "work").mkdir()
        (folder / "config.json").write_text(config_of(program))
        is_port = form in (Form.WATCH, Form.REFERENCE)
        script = folder / "train.py"
        if is_port:
            script.write_text(ported_source(program))
        else:
            script.write_text(plain_source(program, has_fault=form is not Form.HEALTHY))
        for start, is_dying in enumerate([True, False] if dies else [False]):
            environment = {"TRACES": str(folder), "STORE": f"file://{folder}/store-{start}"}
            environment["RATE_FACTOR"] = str(rate_factor)
            if is_dying:
                environment["DIES"] = "1"
            if form is Form.REFERENCE:
                environment["SKIPS"] = json.dumps(skips or {})
            if is_forked:
                code = self._ask(
                    verb="run",
                    folder=str(folder),
                    script=str(script),
                    ranks=2 if "ranks" in program.tags else 1,
                    is_under_exec=form is Form.EXEC,
                    environment=environment,
                )
            else:
                code = self._run_command(script, form, environment)
            if code in (0, 1, None):  # it has not died by the signal
                break
        return Outcome(folder, is_port, code, **self._ask(verb="read", folder=str(folder)))

    def _ask(self, **request: object):
        print(json.dumps(request), file=self._warm.stdin, flush=True)
        if not (answer := self._warm.stdout.readline()):
            raise RuntimeError("the warm process has ended: its error is on stderr")
        return json.loads(answer)

    def _run_command(self, script: Path, form: Form, environment: dict[str, str]) -> int:
        """Start one rank as a user would."""
        folder = script.parent
        command = [sys.executable, script]
        if form is Form.EXEC:
            launcher = Path(sys.executable).with_name("guard")
            command = [launcher, "exec", "--name", "job", "--config", folder / "config.json", "--", *command]
        path = os.pathsep.join(filter(None, [str(_HERE / "library"), os.environ.get("PYTHONPATH")]))
        environment = self._environment | environment | {"PYTHONPATH": path}
        with (folder / "stdout").open("a") as stdout, (folder / "stderr").open("a") as stderr:
            done = subprocess.run(command, cwd=folder / "work", env=environment, stdout=stdout, stderr=stderr)
        return done.returncode
