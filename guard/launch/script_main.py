"""Runs the user's script as `python SCRIPT` would, and tells the launcher how it ended.

Usage: python -m guard.launch.script_main DESCRIPTOR SCRIPT [ARG ...]
"""

import atexit
import json
import os
import pkgutil
import runpy
import signal
import sys
import time
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NoReturn

from wrapt import register_post_import_hook

from guard.endings import Interrupted
from guard.exec.bootstrapping import has_bootstrap
from guard.launch.lone_worker import WithheldVariables, without_withholding
from guard.launch.spare_client import prepare_spare
from guard.runs.assignment import ASSIGNMENT_VARIABLE
from guard.system.device_errors import device_error
from guard.system.gpu_health import watch_gpus

_AFTER_TORCH = ("torch._dynamo", "guard_agents.frontends.loop", "guard.launch.exits", __spec__.name)
"""None of them starts CUDA, or reads a rank's variables. Making an optimizer imports the first."""
_IMPORT_SECONDS = 120.0


def main(*, is_forked: bool = False) -> None:
    descriptor = int(sys.argv[1])
    script = sys.argv[2]
    environment = dict(os.environ)
    folder = Path.cwd()
    if not is_forked:
        _prepare_spare_after_torch()
    os.set_inheritable(descriptor, False)
    sys.argv = sys.argv[2:]
    report = _Report(descriptor)
    atexit.register(report.at_exit)  # the first to be registered runs last
    _restore_signals()
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        watch_gpus()
    withheld = WithheldVariables()
    if os.environ.get("WORLD_SIZE") == "1" and has_bootstrap(os.environ):
        withheld.withhold()
    try:
        _run_as_main(script)
    except Interrupted as error:
        report.exception(error)
        raise
    except SystemExit as error:
        report.is_success = error.code in (None, 0)
        if not report.is_success and withheld.explain(error) and report.is_at_its_start:
            _start_again(descriptor, folder, without_withholding(environment))
        if not report.is_success and device_error(error):  # Hydra, for one, turns exceptions into exit(1)
            report.exception(error)
        raise
    except BaseException as error:
        # Some libraries insist on coming before torch.
        if is_forked and isinstance(error, ImportError) and report.is_at_its_start:
            _start_again(descriptor, folder, environment)
        if withheld.explain(error) and report.is_at_its_start:
            _start_again(descriptor, folder, without_withholding(environment))
        report.exception(error)
        sys.exit(1)
    report.is_success = True


def _start_again(descriptor: int, folder: Path, environment: dict[str, str]) -> NoReturn:
    """Replace this process by a new Python that runs the script from its first line."""
    os.chdir(folder)
    os.set_inheritable(descriptor, True)
    os.execve(sys.executable, sys.orig_argv, environment)


def _prepare_spare_after_torch() -> None:
    """Prepare the spare once it is known which variables the script sets for torch and its compiler."""
    service = json.loads(os.environ.get(ASSIGNMENT_VARIABLE, "{}")).get("service")
    usual_places = {Path(entry) for entry in sys.path}

    at_first: dict[str, str] = {}

    def after_torch(torch: types.ModuleType) -> None:
        if Path(torch.__path__[0]).parent in usual_places:
            at_first.update(os.environ)
            register_post_import_hook(after_compiler, "torch._dynamo")

    def after_compiler(_: types.ModuleType) -> None:
        since = [f"{key}={value}" for key, value in os.environ.items() - at_first.items() if "TORCH" in key]
        prepare_spare(service, ["torch", *since, *_AFTER_TORCH], at_first)

    if service is not None:
        register_post_import_hook(after_torch, "torch")


class _Report:
    def __init__(self, descriptor: int) -> None:
        self.is_success = False
        self._descriptor = descriptor
        self._rank = int(os.environ["RANK"])
        self._pid = os.getpid()
        self._began = time.monotonic()

    @property
    def is_at_its_start(self) -> bool:
        """The script can begin again with nothing lost, and with no other rank noticing."""
        dist = sys.modules.get("torch.distributed")
        has_joined = dist is not None and dist.is_initialized()
        is_early = time.monotonic() - self._began < _IMPORT_SECONDS
        return os.getpid() == self._pid and is_early and not has_joined

    def exception(self, error: BaseException) -> None:
        if os.getpid() != self._pid:  # a fork of the script
            raise error
        from guard.launch.exits import exit_of_exception

        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        self._send(exit_of_exception(self._rank, error.with_traceback(frames)).model_dump_json())

    def at_exit(self) -> None:
        """gloo's threads can abort an interpreter that is shutting down. That must not repeat the job."""
        if self.is_success and os.getpid() == self._pid:
            self._send(json.dumps({"rank": self._rank, "kind": "finished"}))

    def _send(self, line: str) -> None:
        with os.fdopen(self._descriptor, "w", encoding="utf-8") as pipe:
            print(line, file=pipe)


def _restore_signals() -> None:
    """Ray's processes block or ignore these, and a child inherits that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _run_as_main(script: str) -> None:
    if pkgutil.get_importer(script) is not None:  # a folder or zip file with a __main__.py
        runpy.run_path(script, run_name="__main__")
        return
    # Unlike runpy's, this module outlives the script, for its exit handlers and threads.
    path = Path(script).absolute()
    module = types.ModuleType("__main__")
    module.__file__ = str(path)
    module.__loader__ = SourceFileLoader("__main__", str(path))
    sys.modules["__main__"] = module
    sys.path.insert(0, str(path.resolve().parent))
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))


if __name__ == "__main__":
    main()
