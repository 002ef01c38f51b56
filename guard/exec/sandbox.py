"""Runs a command so that it changes no file, whichever library writes.

This file is run as a program, which confines itself and then becomes the command. So it imports only the
standard library. The kernel does the work, in the first of two ways that the system permits:

1. In a mount namespace of its own, every folder gets an overlay in memory. Writes succeed, and are lost.
2. Under Landlock, writes fail.
"""

import contextlib
import ctypes
import os
import re
import stat
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

_NO_FILES = ("/dev", "/proc", "/sys")
"""These hold devices and shared memory, and stay as they are."""
_SOCKETS = "/run"
"""It only becomes read-only, since a socket cannot be reached through an overlay."""
_UNUSABLE = 2

# From the kernel's headers. The numbers of these system calls are the same on x86-64, ARM64 and POWER.
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_MOUNT_SETATTR = 442
_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_ADD_RULE = 445
_LANDLOCK_RESTRICT_SELF = 446
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_REC_PRIVATE = 0x4000 | 0x40000
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4
_MOUNT_ATTR_RDONLY = 1
_PR_SET_NO_NEW_PRIVS = 38
_LANDLOCK_VERSION = 1
_LANDLOCK_PATH_BENEATH = 1
_LANDLOCK_WITH_TRUNCATE = 3
_LANDLOCK_WRITES = 0b111_1111_1111_0010
"""Every right of that version but to execute and to read."""


def around(command: Sequence[str], scratch: str, exit_file: Path) -> list[str]:
    """Return a command line that runs `command` with only the folder `scratch` writable.

    If it cannot be run so, the reason goes to stderr, and 2 is written to `exit_file`.
    """
    return [sys.executable, "-I", "-S", __file__, scratch, str(exit_file), *command]


def _call(function: str, *arguments: Any) -> int:
    typed = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*typed)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _enter_mount_namespace() -> None:
    user = os.geteuid()
    group = os.getegid()
    try:
        _call("unshare", _CLONE_NEWNS)
    except PermissionError:
        _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _call("mount", None, b"/", None, _MS_REC_PRIVATE, None)  # so that no mount below shows outside


def _mount_points() -> set[Path]:
    points = set()
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        escaped = line.split()[4]
        points.add(Path(os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), escaped))))
    return points


def _folders_to_cover(folder: Path, holding_mounts: set[Path]) -> Iterator[Path]:
    """Yield the topmost folders with no mount inside, since an overlay would hide that."""
    if str(folder) in (*_NO_FILES, _SOCKETS):
        return
    if folder not in holding_mounts:
        yield folder
        return
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                yield from _folders_to_cover(Path(entry.path), holding_mounts)


def _cover(folder: Path, lower: int, layer: Path) -> None:
    upper = layer / "upper"
    upper.mkdir(parents=True)
    upper.chmod(stat.S_IMODE(os.fstat(lower).st_mode))
    (layer / "work").mkdir()
    options = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={layer}/work"
    # Only with `userxattr` can an account other than root delete a folder and make it again.
    if os.geteuid():
        options += ",userxattr"
    _call("mount", b"overlay", bytes(folder), b"overlay", 0, options.encode())


def _set_read_only(path: str, is_read_only: bool) -> None:
    to_set = _MOUNT_ATTR_RDONLY if is_read_only else 0
    attributes = struct.pack("4Q", to_set, _MOUNT_ATTR_RDONLY - to_set, 0, 0)
    flags = _AT_RECURSIVE if is_read_only else 0
    _call("syscall", _MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), flags, attributes, len(attributes))


def _discard_writes(scratch: Path) -> None:
    """What cannot be covered, such as a file that is mounted by itself, is left read-only."""
    _enter_mount_namespace()
    here = Path.cwd()
    mounts = _mount_points()
    holding_mounts = {parent for mount in mounts for parent in mount.parents}
    folders = list(_folders_to_cover(Path("/"), holding_mounts))
    # In a user namespace no write gets through a folder of another account's, so ours get their own overlay.
    own = {here, *(parent for parent in here.parents if parent.stat().st_uid == os.geteuid())}
    if os.geteuid():
        folders += sorted(own - holding_mounts - set(folders))[:1]
    writable = _call("syscall", _OPEN_TREE, _AT_FDCWD, bytes(scratch), _OPEN_TREE_CLONE | os.O_CLOEXEC)

    _set_read_only("/", True)
    for mount in mounts:
        if any(mount.is_relative_to(top) for top in _NO_FILES):
            with contextlib.suppress(OSError):  # it was read-only before
                _set_read_only(str(mount), False)

    _call("mount", b"tmpfs", bytes(scratch), b"tmpfs", 0, None)
    layers = Path(f"/proc/self/fd/{os.open(scratch, os.O_PATH)}")
    lowers = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            lowers[folder] = os.open(folder, os.O_PATH)
    for number, (folder, lower) in enumerate(lowers.items()):
        with contextlib.suppress(OSError):
            _cover(folder, lower, layers / str(number))
    _call("syscall", _MOVE_MOUNT, writable, b"", _AT_FDCWD, bytes(scratch), _MOVE_MOUNT_F_EMPTY_PATH)
    os.chdir(here)  # into the overlay


def _deny_writes(scratch: Path) -> None:
    if _call("syscall", _LANDLOCK_CREATE_RULESET, None, 0, _LANDLOCK_VERSION) < _LANDLOCK_WITH_TRUNCATE:
        raise OSError("this kernel's Landlock lets a file be emptied")
    handled = struct.pack("Q", _LANDLOCK_WRITES)
    rules = _call("syscall", _LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    for folder in (scratch, *_NO_FILES):
        rule = struct.pack("=Qi", _LANDLOCK_WRITES, os.open(folder, os.O_PATH))
        _call("syscall", _LANDLOCK_ADD_RULE, rules, _LANDLOCK_PATH_BENEATH, rule, 0)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", _LANDLOCK_RESTRICT_SELF, rules, 0)
    os.environ["TMPDIR"] = str(scratch)
    sys.stderr.write(
        "guard: this system permits no overlay, so the script's writes fail in place of being discarded. "
        "If it cannot do without them, pass --allow-writes\n"
    )


def _confine(scratch: Path) -> None:
    if sys.platform != "linux":
        raise OSError("that needs Linux")
    try:
        _discard_writes(scratch)
    except OSError:
        _deny_writes(scratch)


def _main(scratch: str, exit_file: str, *command: str) -> NoReturn:
    try:
        _confine(Path(scratch).resolve())
    except OSError as error:
        problem = (
            f"this system cannot keep the script from changing files ({error}). "
            "To let it write as it would in a run, pass --allow-writes"
        )
    else:
        try:
            os.execvp(command[0], command)
        except OSError as error:
            problem = f"cannot run {command[0]}: {error.strerror}"
    sys.stderr.write(f"error: {problem}\n")
    Path(exit_file).write_text(str(_UNUSABLE))
    sys.exit(_UNUSABLE)


if __name__ == "__main__":
    _main(*sys.argv[1:])
