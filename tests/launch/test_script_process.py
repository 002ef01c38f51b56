import os
import queue
import signal
import textwrap

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.launch import script_process
from guard.launch.exits import ExitKind
from guard.launch.messages import Exited
from guard.launch.script_process import ScriptProcess, whole_lines
from tests.support.launching import assert_all_end


class Child:
    def __init__(self, folder, source, *arguments, spare=None, **variables):
        (folder / "code").mkdir(exist_ok=True)
        (folder / "code" / "train.py").write_text(textwrap.dedent(source))
        self.events = queue.Queue()
        environment = dict(os.environ, RANK="3") | variables
        self.process = ScriptProcess(
            3, ["code/train.py", *arguments], str(folder), environment, self.events.put, spare
        )

    def next_output(self):
        return self.events.get(timeout=60).lines.decode()

    def finish(self):
        output = ""
        while not isinstance(event := self.events.get(timeout=60), Exited):
            output += event.lines.decode()
        return event.exit, output


def test_a_script_sees_what_it_would_under_python(tmp_path):
    source = """
        import atexit, multiprocessing, pickle, sys
        import sibling

        class Config: ...

        def double(x):
            return 2 * x

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(sys.argv, sibling.VALUE, open("data.txt").read(), pool.map(double, [2]))
            atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Config()))).__name__))
            sys.exit(0)
    """
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "sibling.py").write_text("VALUE = 7")
    (tmp_path / "data.txt").write_text("rows")
    (tmp_path / "pkgutil.py").write_text("raise ImportError('the working directory is not on the path')")
    ended, output = Child(tmp_path, source, "--name", "a b").finish()
    assert ended.kind is ExitKind.FINISHED
    assert output == "['code/train.py', '--name', 'a b'] 7 rows [4]\nConfig\n"


@pytest.mark.parametrize("source", ["def f():\n    1 / 0\nf()", "def f(:"])
def test_a_traceback_holds_only_the_users_frames_and_is_not_printed(tmp_path, source):
    ended, output = Child(tmp_path, source).finish()
    assert (ended.rank, ended.kind, output) == (3, ExitKind.FAILED, "")
    assert "train.py" in ended.traceback
    assert "script_main" not in ended.traceback


def test_a_script_that_cannot_exit_after_its_error_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(script_process, "EXIT_SECONDS", 0.1)
    source = "import threading\nthreading.Thread(target=threading.Event().wait).start()\nraise KeyError('k')"
    ended, _ = Child(tmp_path, source).finish()
    assert ended.kind is ExitKind.FAILED
    assert "KeyError" in ended.traceback


def test_a_crash_while_the_interpreter_shuts_down_is_no_lost_worker(tmp_path):
    source = """
        import os, sys

        class Crash:
            def __del__(self, kill=os.kill, pid=os.getpid(), write=os.write):
                write(1, b"crashing")
                kill(pid, 9)

        crash = Crash()
    """
    ended, output = Child(tmp_path, source).finish()
    assert (ended.kind, output) == (ExitKind.FINISHED, "crashing\n")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("CUDA error: uncorrectable ECC error encountered", ExitKind.DEVICE_FAILED),
        ("[gloo/transport/tcp/pair.cc:547] Connection closed by peer", ExitKind.DISCONNECTED),
        ("shapes cannot be multiplied", ExitKind.FAILED),
    ],
)
def test_an_error_that_the_script_turns_into_an_exit_code_is_still_told_apart(tmp_path, error, kind):
    source = f"import sys\ntry:\n    raise RuntimeError({error!r})\nexcept Exception:\n    sys.exit(1)"
    assert Child(tmp_path, source).finish()[0].kind is kind


@pytest.mark.parametrize(
    ("thrown", "kind"),
    [
        ("CUDA error: uncorrectable ECC error encountered", ExitKind.DEVICE_FAILED),
        ("CUDA error: device-side assert triggered", ExitKind.FAILED),
        ("CUDA error: out of memory", ExitKind.FAILED),
        ("[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2)", ExitKind.TIMED_OUT),
        ("NCCL error: remote process exited or there was a network error", ExitKind.LINK_FAILED),
        (None, ExitKind.LOST),
    ],
)
def test_an_abort_is_judged_by_what_the_watchdog_threw(tmp_path, thrown, kind):
    source = """
        import os, resource, sys
        print("yesterday's log: CUDA error: device-side assert triggered", file=sys.stderr)
        print(sys.argv[1], file=sys.stderr)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    """
    last_words = (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        f"  what():  [PG ID 0 Rank 3] Process group watchdog thread terminated with exception: {thrown}"
    )
    assert Child(tmp_path, source, last_words if thrown else "").finish()[0].kind is kind


def test_signals_reach_the_script_although_its_parent_blocks_them(tmp_path):
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        child = Child(tmp_path, "import time\nprint('up')\ntime.sleep(100)")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    child.next_output()
    child.process.signal(signal.SIGTERM)
    ended, _ = child.finish()
    assert (ended.kind, ended.reason) == (ExitKind.LOST, "it was killed by SIGTERM")


def test_a_frozen_script_is_killed_with_what_it_started(tmp_path):
    source = """
        import os, signal, subprocess
        print(f"{os.getpid()} {subprocess.Popen(['sleep', '100']).pid}")
        os.kill(os.getpid(), signal.SIGSTOP)
    """
    child = Child(tmp_path, source)
    processes = [psutil.Process(int(pid)) for pid in child.next_output().split()]
    child.process.kill()
    assert_all_end(processes)


@given(st.lists(st.text("ab\r\n", min_size=1).map(str.encode)))
def test_output_is_cut_only_at_line_ends_and_nothing_is_lost(chunks):
    pieces = list(whole_lines(iter(chunks)))
    assert all(piece.endswith((b"\n", b"\r")) for piece in pieces)
    assert b"".join(pieces) in (b"".join(chunks), b"".join(chunks) + b"\n")
