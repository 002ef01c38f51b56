"""Which of a node's GPUs each rank uses, and whether torch can see them."""

import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence

_PROBE = "import torch; print(torch.__version__, torch.accelerator.is_available())"
_PROBE_SECONDS = 120


def visible_gpus(gpus_by_rank: Iterable[Sequence[str]]) -> list[str]:
    """Order one node's GPUs so that, with G for each rank, local rank r has those from r * G on.

    Ray sorts them as text, whichever rank holds them.
    """
    return list(dict.fromkeys(gpu for gpus in gpus_by_rank for gpu in gpus))


def why_torch_sees_no_gpu(environment: Mapping[str, str]) -> str | None:
    """Asks in a process of its own, since a process that has touched CUDA cannot fork or change its GPUs."""
    command = [sys.executable, "-P", "-c", _PROBE]
    try:
        probe = subprocess.run(
            command, env=environment, capture_output=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None
    match probe.stdout.split()[-2:]:
        case [version, "False"]:
            warnings = [line for line in probe.stderr.splitlines() if "CUDA" in line]
            return ": ".join([f"torch {version} sees no GPU", *warnings[:1]])
    return None
