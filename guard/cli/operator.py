"""What the operators' commands share: finding a run's coordinator, and seeing an order through."""

import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

import typer

from guard.cli.output import plain, terminal, to_json
from guard.coordinator.history import last_status, load_history, no_such_run, run_names
from guard.errors import CoordinatorUnavailable, GuardError
from guard.records import Command, Outcome
from guard.runs.run_folder import RunFolder
from guard.wire import discovery
from guard.wire.client import Client
from guard.wire.endpoint import Endpoint
from guard.wire.messages import Order, OrderRequest, OrderState, RunQuery, RunStatus
from guard.wire.methods import PLACE_ORDER, STATUS, BadToken, UnknownRun, WrongRole

log = logging.getLogger(__name__)

_CALL_SECONDS = 5.0


def statuses(dir: str | None, name: str | None) -> list[RunStatus]:
    """Ask GUARD_ADDRESS if it is set, or else the run folders and the coordinators that they name."""
    endpoint = _configured()
    if endpoint:
        return _ask(endpoint, name)
    if name is None:
        return list(_statuses_in(dir))
    status = _status_in(RunFolder(dir, name))
    if status:
        return [status]
    raise no_such_run(RunFolder(dir, name))


def _statuses_in(dir: str | None) -> Iterator[RunStatus]:
    for name in run_names(dir):
        try:
            status = _status_in(RunFolder(dir, name))
            if status:
                yield status.replace(ranks=())
        except GuardError as error:  # one damaged folder must not hide the other runs
            log.warning("%s: %s", name, error)


def _status_in(folder: RunFolder) -> RunStatus | None:
    live = _find_in(folder)
    return live[1] if live else last_status(folder)


def _configured() -> Endpoint | None:
    address = os.environ.get("GUARD_ADDRESS")
    return Endpoint.from_environment(address, "operator") if address else None


def _ask(endpoint: Endpoint, name: str | None) -> list[RunStatus]:
    with Client(endpoint) as client:
        return list(client.call(STATUS, RunQuery(name=name), _CALL_SECONDS).runs)


def _find_in(folder: RunFolder) -> tuple[Endpoint, RunStatus] | None:
    places: list[RunFolder | Path] = [folder, folder.local_path.parent] if folder.local_path else [folder]
    for endpoint in filter(None, map(discovery.find, places)):
        try:
            [status] = _ask(endpoint, folder.name)
        except (CoordinatorUnavailable, UnknownRun, WrongRole):
            continue
        except BadToken:
            raise BadToken(
                f"the run's coordinator needs a token: set GUARD_ADDRESS={endpoint.address} "
                "and GUARD_OPERATOR_TOKEN"
            ) from None
        record = folder.read_record()
        if record is None or record.run_id == status.run_id:  # a stale address may be another's by now
            return endpoint, status
    return None


class LiveRun:
    """A run whose coordinator answers, and so can be given orders."""

    def __init__(self, dir: str | None, name: str) -> None:
        self._dir = dir
        folder = RunFolder(dir, name)
        endpoint = _configured()
        if endpoint:
            self._endpoint = endpoint
            [self.status] = _ask(endpoint, name)
        elif live := _find_in(folder):
            self._endpoint, self.status = live
        elif left := last_status(folder):
            raise GuardError(_why_out_of_reach(left))
        else:
            raise no_such_run(folder)

    def order(self, command: Command, timeout: float, as_json: bool) -> None:
        """Give the order and tell what came of it. Exits 1 unless it took effect."""
        order = self._see_through(command, time.monotonic() + timeout)
        if as_json:
            typer.echo(to_json(order, indent=2))
        else:
            terminal().print(plain(_account(order, timeout)))
        if order.state is not OrderState.APPLIED:
            raise typer.Exit(1)

    def _see_through(self, command: Command, deadline: float) -> Order:
        request = OrderRequest(name=self.status.name, command=command)
        with Client(self._endpoint) as client:
            order = client.call_with_retries(PLACE_ORDER, request, time.monotonic() + _CALL_SECONDS)
            while not order.settled and (left := deadline - time.monotonic()) > 0:
                wait = min(left, 1.0)
                try:
                    latest = client.call(PLACE_ORDER, request.replace(wait=wait), wait + _CALL_SECONDS)
                except CoordinatorUnavailable:  # an embedded coordinator ends with its run
                    latest = self._from_the_journal(order)
                    time.sleep(0.1)
                if latest == order and order.state is OrderState.APPLIED:
                    break  # all ranks act together, so only some confirmations are missing
                order = latest
        return order

    def _from_the_journal(self, order: Order) -> Order:
        try:
            orders = load_history(self._dir, self.status.name, ask_coordinator=False).orders
        except GuardError:
            return order
        return next((each for each in orders if each.command.id == order.command.id), order)


def _why_out_of_reach(left: RunStatus) -> str:
    if left.state in set(Outcome) - {Outcome.RESTARTING}:
        return f"the run {left.name!r} is not live: no coordinator answers, and its state is {left.state}"
    return (
        f"no coordinator answers for the run {left.name!r}, and no end of it is on record. If it is live, "
        "give the command on the machine of its rank 0 or its launcher, as the account that started it"
    )


def _account(order: Order, timeout: float) -> str:
    match order.state:
        case OrderState.APPLIED:
            ranks = f"{order.confirmed} of {order.world_size} ranks confirmed"
            return f"Took effect at step {order.step} ({ranks}): {order.message}"
        case OrderState.REFUSED | OrderState.EXPIRED:
            return f"Did not take effect: {order.message}"
        case OrderState.DECIDED:
            return f"Decided, but no rank has confirmed it within {timeout:g} s: {order.message}"
        case OrderState.WAITING:
            return (
                f"Has not taken effect within {timeout:g} s. The order stands, and applies at the run's next "
                "step unless the run ends or restarts first. A stop takes effect only after its save."
            )
