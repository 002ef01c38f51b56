"""The file by which operators' commands find the coordinator of a run folder."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from pydantic import Field

from guard.errors import GuardError
from guard.records import Record
from guard.runs.run_folder import RunFolder, draft_name
from guard.system.deadline import call_with_timeout
from guard.wire.endpoint import Endpoint

log = logging.getLogger(__name__)

FILE_NAME = "coordinator.json"
_WRITE_SECONDS = 10.0


class AddressFile(Record):
    """The content of coordinator.json."""

    version: int = 1
    address: str
    token: str | None = Field(None, repr=False)
    """An embedded coordinator's generated operator token, in its own folder only."""
    ca: str | None = None
    home: str | None = None
    """The folder of a launcher's coordinator, where the journal and the token are."""
    has_journal: bool = False
    """The coordinator keeps its journal in the folder that this file is in."""


def announce(dir: Path, endpoint: Endpoint) -> None:
    """Leave a coordinator's address in its own folder. With a token, only the owner can read it."""
    content = AddressFile(address=endpoint.address, token=endpoint.token, ca=endpoint.ca, has_journal=True)
    draft = dir / draft_name(FILE_NAME)
    mode = 0o600 if endpoint.token else 0o666

    def write() -> None:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
            file.write(content.model_dump_json())
        draft.replace(dir / FILE_NAME)

    _write_or_warn(write, dir)


def withdraw(dir: Path, endpoint: Endpoint) -> None:
    """Remove what `announce` left, unless another coordinator has taken the folder since."""
    present = read_address_file(dir)
    if present is not None and present.address == endpoint.address:
        with contextlib.suppress(OSError):
            (dir / FILE_NAME).unlink()


def publish(folder: RunFolder, address: str, *, home: Path | None = None) -> None:
    """Leave the address of the run's coordinator in the run folder. It writes no secret and never fails.

    `home` is the folder of an embedded coordinator that lives elsewhere.
    """
    elsewhere = str(home) if home else os.environ.get("GUARD_COORDINATOR_DIR")
    content = AddressFile(address=address, ca=Endpoint.from_environment(address).ca, home=elsewhere)

    def write() -> None:
        present = read_address_file(folder)
        if present is None or present.address != address:
            folder.write_file(FILE_NAME, content.model_dump_json().encode())

    _write_or_warn(write, folder.url)


def journals_in(folder: RunFolder, address: str) -> bool:
    """Return whether the coordinator at that address keeps its journal in the run's own folder."""
    found = read_address_file(folder)
    return found is not None and found.has_journal and found.address == address


def _write_or_warn(write: Callable[[], None], place: Path | str) -> None:
    try:
        call_with_timeout(write, _WRITE_SECONDS, "the write")
    except Exception as error:  # each fsspec backend has errors of its own
        log.warning("cannot leave the coordinator's address in %s/%s: %s", place, FILE_NAME, error)


def read_address_file(folder: RunFolder | Path) -> AddressFile | None:
    """Return None if the file is missing or damaged: the run's next start replaces it."""
    try:
        content = (
            (folder / FILE_NAME).read_bytes() if isinstance(folder, Path) else folder.read_file(FILE_NAME)
        )
        return AddressFile.model_validate_json(content or b"")
    except (OSError, ValueError, GuardError):
        return None


def find(folder: RunFolder | Path) -> Endpoint | None:
    """Return the folder's last coordinator, with an operator's credentials. It may be gone."""
    found = read_address_file(folder)
    if found is None:
        return None
    at_home = read_address_file(Path(found.home)) if found.home else None
    if at_home and at_home.address == found.address:
        found = at_home
    # The environment's token is not offered: whoever can write the folder chooses this address.
    return Endpoint(found.address, found.token, found.ca)
