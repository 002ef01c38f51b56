"""A process that has done the slow imports, and forks a new worker for each `spare_client` that asks.

Usage: python -m guard.launch.spare NAME [MODULE | VARIABLE=VALUE ...]
"""

import contextlib
import fcntl
import gc
import importlib
import io
import itertools
import os
import runpy
import select
import signal
import socket
import sys
import threading

from guard.system import local_socket
from guard.system.local_socket import Message

_ABOVE_THOSE_PASSED = 512


def main() -> None:
    name, *modules = sys.argv[1:]
    listener = local_socket.listen(name)  # early, since to wait for these imports beats beginning them anew
    for module in modules:
        variable, is_set, value = module.partition("=")
        os.environ.update({variable: value}) if is_set else importlib.import_module(module)
    gc.freeze()  # or the children's collections would copy every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection = listener.accept()[0]
        if os.fork() == 0:
            listener.close()
            _become(_fork_worker(connection))
            return
        connection.close()
    os._exit(0)


def _fork_worker(connection: socket.socket) -> Message:
    """Returns only in the worker. Its parent tells the client of its end, and ends it with the client."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)
    local_socket.peer_of(connection)
    request = local_socket.receive(connection)
    pid = os.fork()
    if pid == 0:
        os.setpgid(0, 0)
        connection.close()
        return request
    for descriptor in request.descriptors:
        os.close(descriptor)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # a scheduler sends it to every process

    def kill() -> None:
        for each in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError):
                each(pid, signal.SIGKILL)

    def kill_with_client() -> None:
        with contextlib.suppress(OSError):
            local_socket.send(connection, pid)
            connection.recv(1)
        kill()

    threading.Thread(target=kill_with_client, daemon=True).start()
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # its id stays its own until it is reaped
    kill()
    with contextlib.suppress(OSError):
        local_socket.send(connection, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _become(request: Message) -> None:
    """Run in the client's place, as `python ARGUMENT ...` would."""
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, _ABOVE_THOSE_PASSED) for each in request.descriptors]
    for descriptor in request.descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, request.header["numbers"], strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    for number, name in ((1, "stdout"), (2, "stderr")):  # the old ones remember that they could seek
        old = getattr(sys, name)
        file = io.FileIO(number, "w", closefd=False)
        stream = io.TextIOWrapper(file, old.encoding, old.errors, write_through=True)
        vars(sys).update({name: stream, f"__{name}__": stream})
    os.chdir(request.header["cwd"])
    os.environ.clear()
    os.environ.update(request.header["environment"])
    numpy = sys.modules.get("numpy")
    if numpy:  # or every rank would draw the same numbers
        numpy.random.seed()
    torch = sys.modules.get("torch")
    if torch:
        torch.default_generator.seed()
    arguments = request.header["arguments"]
    sys.orig_argv = [sys.executable, *arguments]
    program, *rest = itertools.dropwhile(lambda each: each in ("-u", "-P"), arguments)
    if program == "-m":
        sys.argv = rest
        importlib.import_module(rest[0]).main(is_forked=True)
    else:
        sys.argv = [program, *rest]
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main()
