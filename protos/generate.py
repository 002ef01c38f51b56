"""Regenerates the stubs in guard/wire from the .proto files. With --check, only compares them.

Stubs demand at least the protobuf that generated them, so the oldest supported tools do it, from a
virtual environment of their own.
"""

import argparse
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

PROTOS = Path(__file__).resolve().parent
ROOT = PROTOS.parent
TOOLS = ROOT / ".tools" / "protoc"
PINS = ["grpcio-tools==1.49.1", "grpcio==1.49.1", "protobuf==4.21.12", "setuptools<80"]
HEADER = "# mypy: ignore-errors\n"


def tools_python() -> Path:
    python, installed = TOOLS / "bin" / "python", TOOLS / "pins.txt"
    if not installed.exists() or installed.read_text().split() != PINS:
        if sys.version_info[:2] != (3, 11):
            sys.exit("run this with Python 3.11: the pinned grpcio-tools has no wheel for a later one")
        venv.create(TOOLS, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "--only-binary=:all:", *PINS], check=True)
        installed.write_text("\n".join(PINS))
    return python


def generate() -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as out:
        protoc = [tools_python(), "-W", "ignore", "-m", "grpc_tools.protoc"]
        subprocess.run([*protoc, f"-I{PROTOS}", f"--python_out={out}", *PROTOS.rglob("*.proto")], check=True)
        return {ROOT / stub.relative_to(out): HEADER + stub.read_text() for stub in Path(out).rglob("*.py")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit 1 if a committed stub is out of date")
    check = parser.parse_args().check
    for path, text in generate().items():
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path.relative_to(ROOT)} is out of date: run protos/generate.py")


if __name__ == "__main__":
    main()
