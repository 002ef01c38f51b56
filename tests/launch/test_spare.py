"""A script that the spare process runs behaves as one that `python` does."""

import signal
import time

import psutil
import pytest

from guard.launch.exits import ExitKind
from guard.launch.node_service import NodeService
from guard.launch.spare_client import prepare_spare, service_name, spare_name
from guard.records.base import new_id
from guard.system import local_socket
from tests.launch.test_script_process import Child
from tests.support.launching import assert_all_end


@pytest.fixture(scope="module")
def spare():
    job = new_id()
    service = NodeService(service_name(job, "node"), "node")
    modules = ["PYTHONTZPATH=/zones", "zoneinfo", "numpy", "guard.launch.script_main"]
    prepare_spare(service_name(job, "node"), modules)
    while True:
        try:
            local_socket.connect(spare_name(service_name(job, "node")), 1).close()
            break
        except ConnectionRefusedError:
            time.sleep(0.05)
    yield job, "node"
    service._spare.communicate(timeout=30)


def test_it_has_done_the_imports_and_takes_the_clients_place(tmp_path, spare):
    source = """
        import atexit, os, sys
        print("numpy" in sys.modules, sys.argv, os.environ["RANK"], os.listdir(), sys.stdin.read() == "")
        print(__import__("numpy").random.rand())
        atexit.register(print, "at exit")
        sys.exit(3)
    """
    (ended, output), (_, again) = (Child(tmp_path, source, "a b", spare=spare).finish() for _ in range(2))
    first, number, last = output.splitlines()
    assert (first, last) == ("True ['code/train.py', 'a b'] 3 ['code'] True", "at exit")
    assert ended.reason == "exited with code 3"
    assert number not in again


def test_signals_and_a_kill_reach_the_script_and_what_it_started(tmp_path, spare):
    source = """
        import os, subprocess
        child = subprocess.Popen(["sleep", "99"])
        print(f"{os.getpid()} {child.pid}")
        child.wait()
    """
    for end, name in (
        (lambda each: each.signal(signal.SIGTERM), "SIGTERM"),
        (lambda each: each.kill(), "SIGKILL"),
    ):
        child = Child(tmp_path, source, spare=spare)
        processes = [psutil.Process(int(pid)) for pid in child.next_output().split()]
        end(child.process)
        assert child.finish()[0].reason == f"it was killed by {name}"
        assert_all_end(processes)


def test_a_library_that_must_be_imported_first_gets_a_new_process(tmp_path, spare):
    source = "import sys\nif 'numpy' in sys.modules:\n    raise ImportError('import me first')\nprint('ran')"
    ended, output = Child(tmp_path, source, spare=spare).finish()
    assert (ended.kind, output) == (ExitKind.FINISHED, "ran\n")


def test_an_import_error_of_a_fork_or_of_a_rank_that_has_joined_repeats_nothing(tmp_path, spare):
    source = """
        import os, torch.distributed as dist
        print("began")
        if os.fork() == 0:
            import no_such_module
        os.wait()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        import no_such_module
    """
    ended, output = Child(tmp_path, source, spare=spare).finish()
    assert (ended.kind, output.count("began")) == (ExitKind.FAILED, 1)


def test_a_variable_holds_for_the_imports_that_follow_it(tmp_path, spare):
    source = "import os, zoneinfo\nprint(zoneinfo.TZPATH, 'PYTHONTZPATH' in os.environ)"
    assert Child(tmp_path, source, spare=spare).finish()[1] == "('/zones',) False\n"


def test_its_streams_can_be_reconfigured(tmp_path, spare):
    source = "import sys\nsys.stdout.reconfigure(encoding='utf-8')\nprint(sys.stderr.seekable())"
    assert Child(tmp_path, source, spare=spare).finish()[1] == "False\n"


def test_with_no_spare_python_runs_it(tmp_path):
    ended, output = Child(
        tmp_path, "import sys\nprint('numpy' in sys.modules)", spare=("no", "node")
    ).finish()
    assert (ended.kind, output) == (ExitKind.FINISHED, "False\n")
