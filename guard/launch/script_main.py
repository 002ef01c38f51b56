"""Runs the user's script as `python SCRIPT` would, and tells the launcher about an uncaught exception.

Usage: python -m guard.launch.script_main DESCRIPTOR SCRIPT [ARG ...]
"""

import os
import pkgutil
import runpy
import signal
import sys
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path

from guard.errors import Interrupted


def main() -> None:
    descriptor, script = int(sys.argv[1]), sys.argv[2]
    os.set_inheritable(descriptor, False)
    sys.argv = sys.argv[2:]
    rank, pid = int(os.environ["RANK"]), os.getpid()
    _restore_signals()
    try:
        _run_as_main(script)
    except BaseException as error:
        is_plain_exit = isinstance(error, SystemExit) and not isinstance(error, Interrupted)
        if is_plain_exit or os.getpid() != pid:
            raise
        _report(descriptor, rank, error)
        sys.exit(error.code if isinstance(error, Interrupted) else 1)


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


def _report(descriptor: int, rank: int, error: BaseException) -> None:
    from guard.launch.endings import ending_of_exception

    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    ending = ending_of_exception(rank, error.with_traceback(frames))
    with os.fdopen(descriptor, "w", encoding="utf-8") as pipe:
        print(ending.model_dump_json(), file=pipe)


if __name__ == "__main__":
    main()
