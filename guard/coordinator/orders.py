"""Follows operators' commands from the journal to the ranks' confirmations."""

from collections import defaultdict

from guard.coordinator.journal import Journal
from guard.records import Command, Directive, Overrides
from guard.wire import limits
from guard.wire.messages import Confirmation, Order, OrderState
from guard.wire.methods import OverLimit


class Orders:
    """The orders of one run."""

    def __init__(self, journal: Journal, run: int) -> None:
        self._journal = journal
        self._run = run
        self._open = {
            order.command.id: order for order in journal.reader.entries(run, Order) if not order.settled
        }
        self._confirmed: defaultdict[str, set[int]] = defaultdict(set)

    def get(self, id: str) -> Order | None:
        return self._open.get(id) or self._journal.get(self._run, Order, id)

    def waiting(self) -> tuple[Command, ...]:
        return tuple(order.command for order in self._open.values() if order.state is OrderState.WAITING)

    def place(self, command: Command, world_size: int) -> Order:
        if len(self.waiting()) >= limits.WAITING_COMMANDS:
            raise OverLimit(f"{limits.WAITING_COMMANDS} commands already wait for the run's next step")
        return self._save(Order(command=command, world_size=world_size))

    def decided(self, directive: Directive, before: Overrides) -> None:
        order = self._open.get(directive.id)
        if order and order.state is OrderState.WAITING:
            refused = not directive.incident.actions and directive.overrides == before
            state = OrderState.REFUSED if refused else OrderState.DECIDED
            self._save(order.replace(state=state, message=directive.incident.message))

    def confirm(self, rank: int, confirmation: Confirmation) -> None:
        order = self._open.get(confirmation.directive_id)
        if order and order.state is not OrderState.WAITING:
            ranks = self._confirmed[order.command.id]
            ranks.add(rank)
            confirmed = max(order.confirmed, len(ranks))
            self._save(order.replace(state=OrderState.APPLIED, step=confirmation.step, confirmed=confirmed))

    def expire(self, why: str) -> None:
        """Close the open orders, lest they reach other workers than those they were meant for."""
        for order in list(self._open.values()):
            if order.state is OrderState.WAITING:
                self._save(order.replace(state=OrderState.EXPIRED, message=why))

    def _save(self, order: Order) -> Order:
        id = order.command.id
        self._journal.put(self._run, id, order)
        self._open[id] = order
        if order.settled:
            del self._open[id]
            self._confirmed.pop(id, None)
        return order
