"""Makes a virtual environment that can serve and operate runs, but not train.

Usage: python deploy/install_coordinator.py FOLDER
"""

import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
FOR_TRAINING_ONLY = {"numpy", "ray", "safetensors", "torch"}


def coordinator_requirements() -> list[str]:
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [each for each in project["dependencies"] if re.split(r"[^\w-]", each)[0] not in FOR_TRAINING_ONLY]


def install(folder: Path) -> None:
    venv.create(folder, symlinks=True)
    python = str(folder / "bin" / "python")
    pip_install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
    subprocess.run([*pip_install, *coordinator_requirements()], check=True)
    subprocess.run([*pip_install, "--no-deps", str(PROJECT)], check=True)
    # A missing library should fail the build, not the first start.
    imports = "import guard.coordinator.standalone, guard.cli.operator, guard.report.page"
    subprocess.run([python, "-I", "-c", imports], check=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    install(Path(sys.argv[1]))
