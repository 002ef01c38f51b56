"""Small volumes that really fill up."""

import ctypes
import os
import subprocess

import pytest

_NEW_MOUNT_NAMESPACE = 0x20000


def require_mounts():
    if subprocess.run(["sh", "-c", "unshare --mount true"], capture_output=True, check=False).returncode:
        pytest.skip("needs the right to mount a volume")


def enter_volume(folder, size):
    """Work on a volume that only this thread and its later ones see. Call it in a process of its own."""
    assert ctypes.CDLL(None).unshare(_NEW_MOUNT_NAMESPACE) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={int(size)}", "volume", folder], check=True)
    os.chdir(folder)
