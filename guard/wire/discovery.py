"""The file by which operators' commands find the coordinator of a run folder."""

import contextlib
import logging
import os
from pathlib import Path

from pydantic import Field

from guard.records import Record
from guard.run_folder import RunFolder
from guard.wire.endpoint import Endpoint

log = logging.getLogger(__name__)

FILE_NAME = "coordinator.json"


class Signpost(Record):
    version: int = 1
    address: str
    token: str | None = Field(None, repr=False)
    """An embedded coordinator's generated operator token, in its own folder only."""
    ca: str | None = None
    home: str | None = None
    """The folder of a launcher's coordinator, where the journal and the token are."""


def announce(dir: Path, endpoint: Endpoint) -> None:
    """Leave a coordinator's address in its own folder. With a token, only the owner can read it."""
    signpost = Signpost(address=endpoint.address, token=endpoint.token, ca=endpoint.ca)
    draft, mode = dir / f".{FILE_NAME}.draft", 0o600 if endpoint.token else 0o666
    try:
        draft.unlink(missing_ok=True)
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
            file.write(signpost.model_dump_json())
        draft.replace(dir / FILE_NAME)
    except OSError as error:
        log.warning("cannot leave the coordinator's address in %s: %s", dir, error)


def withdraw(dir: Path) -> None:
    with contextlib.suppress(OSError):
        (dir / FILE_NAME).unlink()


def publish(folder: RunFolder, address: str, *, home: Path | None = None) -> None:
    """Leave the address of the run's coordinator in the run folder. It writes no secret and never fails.

    `home` is the folder of an embedded coordinator that lives elsewhere.
    """
    try:
        present = read_signpost(folder)
        if present is None or present.address != address:
            elsewhere = str(home) if home else os.environ.get("GUARD_COORDINATOR_DIR")
            signpost = Signpost(address=address, ca=Endpoint.from_environment(address).ca, home=elsewhere)
            folder.write_file(FILE_NAME, signpost.model_dump_json().encode())
    except Exception as error:  # each fsspec backend has errors of its own
        log.warning("cannot leave the coordinator's address in %s: %s", folder.url, error)


def read_signpost(folder: RunFolder | Path) -> Signpost | None:
    try:
        if isinstance(folder, Path):
            return Signpost.model_validate_json((folder / FILE_NAME).read_bytes())
        return Signpost.model_validate_json(folder.fs.cat_file(f"{folder.path}/{FILE_NAME}"))
    except (OSError, ValueError):
        return None


def find(folder: RunFolder | Path) -> Endpoint | None:
    """The coordinator that last served the folder, with an operator's credentials. It may be gone."""
    signpost = read_signpost(folder)
    if signpost is None:
        return None
    at_home = read_signpost(Path(signpost.home)) if signpost.home else None
    if at_home and at_home.address == signpost.address:
        signpost = at_home
    # The environment's token is not offered: whoever can write the folder chooses this address.
    return Endpoint(signpost.address, signpost.token, signpost.ca)
