"""The format of a file in a run's `rescue/` folder, in which survivors leave copies of the state.

It is a line of JSON with the labels, lengths and a CRC-32, then each payload, then the model's block.
"""

import json
import zlib
from collections.abc import Sequence
from typing import Any

from guard.runs.copies import Label, Moment
from guard.runs.run_folder import RunFolder

RESCUE_VERSION = 1


def file_name(moment: Moment, rank: int, *, has_model: bool) -> str:
    """Return a name in the run's folder that no other rank and no other start uses."""
    kind = "step" if has_model else "own"
    return f"rescue/{kind}-{moment.step}-{moment.start}-{moment.serial}-rank-{rank}"


def write(folder: RunFolder, name: str, copies: Sequence[tuple[Label, bytes]], block: memoryview) -> None:
    """Write copies of which at most one has a model, whose tensors are in `block`."""
    payloads = b"".join(payload for _, payload in copies)
    header = {
        "version": RESCUE_VERSION,
        "copies": [[label, len(payload)] for label, payload in copies],
        "crc": zlib.crc32(block, zlib.crc32(payloads)),
        "bytes": len(payloads) + len(block),
    }
    with folder.create(name) as file:
        for part in (json.dumps(header).encode() + b"\n", payloads, block):
            file.write(part)


def read_header(file: Any, size: int) -> tuple[list[tuple[Label, int]], int | None]:
    """Return each copy's label and length, and the CRC.

    There are no copies in a file that was cut short, or is of a later release.
    """
    try:
        header = json.loads(file.readline())
        rest = size - file.tell()
        if header["version"] != RESCUE_VERSION or header.get("bytes", rest) != rest:
            return [], None
        return [(Label.from_json(fields), int(length)) for fields, length in header["copies"]], header["crc"]
    except (ValueError, LookupError, TypeError):
        return [], None
