"""Lets the tasks of a step compare a few words before any has imported torch.

Each asks task 0 again and again, and holds no connection open, so thousands need one descriptor there.
"""

import contextlib
import socket
import time
from collections.abc import Sequence

_LONGEST_LINE = 256
_CALL_SECONDS = 2.0
_TELLING_SECONDS = 10.0
_WAIT, _ABSENT, _ALIKE = "wait", "absent", "alike"


def roll_call(
    address: str, port: int, key: str, rank: int, count: int, words: Sequence[str], seconds: float
) -> list[bool] | None:
    """For each word, whether all tasks have the same. None if one did not come in time."""
    if rank == 0:
        verdict = _answer(address, port, key, count, list(words), seconds)
    else:
        verdict = _ask(address, port, key, [str(rank), *words], seconds)
    is_sound = verdict[:1] == [_ALIKE] and len(verdict) == len(words) + 1
    return [flag == "1" for flag in verdict[1:]] if is_sound else None


def _answer(address: str, port: int, key: str, count: int, words: list[str], seconds: float) -> list[str]:
    try:  # a node's own name may stand for loopback there, so on several nodes every interface it is
        server = socket.create_server((address if address == "127.0.0.1" else "", port), backlog=4096)
    except OSError:
        return [_ABSENT]
    others, heard, told = {str(rank) for rank in range(1, count)}, dict[str, list[str]](), set[str]()
    verdict, deadline = [_WAIT], time.monotonic() + seconds
    with server:
        server.settimeout(0.1)
        while verdict == [_WAIT] or (told != heard.keys() and time.monotonic() < deadline):
            with contextlib.suppress(OSError), server.accept()[0] as caller:
                caller.settimeout(_CALL_SECONDS)
                line = _read(caller, key)
                if len(line) == len(words) + 1 and line[0] in others:
                    heard[line[0]] = line[1:]
                    _write(caller, key, verdict)
                    told.update([] if verdict == [_WAIT] else line[:1])
            if verdict == [_WAIT] and (len(heard) == len(others) or time.monotonic() > deadline):
                flags = [str(int(len(set(each)) == 1)) for each in zip(words, *heard.values(), strict=True)]
                verdict = [_ALIKE, *flags] if len(heard) == len(others) else [_ABSENT]
                deadline = time.monotonic() + _TELLING_SECONDS
    return verdict


def _ask(address: str, port: int, key: str, line: list[str], seconds: float) -> list[str]:
    deadline, pause, is_counted = time.monotonic() + seconds, 0.02, False
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((address, port), _CALL_SECONDS) as first:
            _write(first, key, line)
            if (verdict := _read(first, key)) and verdict != [_WAIT]:
                return verdict
            if verdict and not is_counted:  # task 0 now counts on this one, and may have started later
                deadline, is_counted = time.monotonic() + seconds + _TELLING_SECONDS, True
        time.sleep(pause := min(2 * pause, 1.0))
    return [_ABSENT]


def _write(connection: socket.socket, key: str, words: list[str]) -> None:
    connection.sendall(" ".join([key, *words]).encode() + b"\n")


def _read(connection: socket.socket, key: str) -> list[str]:
    """Nothing from another step, or another program, that has come upon the same port."""
    with connection.makefile("rb") as stream:
        words = stream.readline(_LONGEST_LINE).decode(errors="replace").split()
    return words[1:] if words[:1] == [key] else []
