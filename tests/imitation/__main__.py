"""Runs a command on the imitation. This Python, and those that the command starts, need torch's CUDA build.

Usage: python -m tests.imitation COMMAND [ARG ...]
"""

import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def build() -> Path:
    """Compile the library unless that has been done for these sources, and return its folder."""
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    # NVIDIA's wheel of the runtime lacks the headers in crt/, which Triton's has.
    headers = ["nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include"]
    if not all((packages / folder).is_dir() for folder in headers):
        sys.exit(
            f"{sys.executable} has no torch for CUDA 13. `make .tools/cuda/installed` makes one that has."
        )
    sources = sorted((HERE / "native").iterdir())
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    folder = Path(sys.prefix, "imitation", digest[:16])
    if not (folder / "libcuda.so.1").exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = folder / f"{os.getpid()}.so"
        options = ["-std=c++20", "-O1", "-Wall", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        options += [f"-isystem{packages / name}" for name in headers]
        units = [source for source in sources if source.suffix == ".cpp"]
        subprocess.run(["g++", *options, *units, "-o", unfinished], check=True)
        unfinished.rename(folder / "libcuda.so.1")
    if not (folder / "libnvidia-ml.so.1").is_symlink():
        (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    return folder


def before(variable: str, *entries: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, entries), os.environ.get(variable)]))


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    library = build()
    with tempfile.TemporaryDirectory(prefix="imitation-") as folder:
        variables = {
            "IMITATION_FOLDER": folder,
            "LD_PRELOAD": before("LD_PRELOAD", library / "libcuda.so.1"),
            "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", library),
            "PYTHONPATH": before("PYTHONPATH", HERE / "startup", ROOT, ROOT / "agents"),
            "PATH": before("PATH", Path(sys.executable).parent),
        }
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | variables).returncode)


if __name__ == "__main__":
    main()
