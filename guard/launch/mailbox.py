"""A Ray actor that carries messages between the launcher and one group of workers.

Ray Train's own channel, `report`, is a barrier that is polled every few seconds, and it only goes one way.
"""

import asyncio
import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import ray
import ray.cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from guard.launch.messages import Event, Order, Shutdown

_MAX_EVENTS = 1024


class _Box:
    """Holds a queue of the workers' events, and a log of the launcher's orders.

    Events stay pickled here: reading a worker's actor handle would import Ray Train, which is slow.
    """

    def __init__(self) -> None:
        # Bounded, so that a script which prints faster than the terminal reads waits as it would on a pipe.
        self._events: asyncio.Queue[bytes] = asyncio.Queue(_MAX_EVENTS)
        self._orders: list[Order] = []
        self._ordered = asyncio.Condition()

    async def post(self, event: bytes) -> None:
        await self._events.put(event)

    async def collect(self, timeout: float) -> list[bytes]:
        events = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                events.append(await self._events.get())
        return events + [self._events.get_nowait() for _ in range(self._events.qsize())]

    async def order(self, order: Order) -> None:
        async with self._ordered:
            self._orders.append(order)
            self._ordered.notify_all()

    async def await_order(self, index: int) -> Order:
        async with self._ordered:
            await self._ordered.wait_for(lambda: index < len(self._orders))
        return self._orders[index]


class Mailbox:
    """A handle on the actor, held by the launcher and by each worker."""

    def __init__(self, workers: int, runtime_env: dict[str, Any]) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        calls = 4 * workers + 8  # each worker can wait for an order, and with two streams and an exit
        box: Any = ray.remote(_Box)
        self._box = box.options(
            num_cpus=0, max_concurrency=calls, scheduling_strategy=here, runtime_env=runtime_env
        ).remote()

    def post(self, event: Event) -> None:
        ray.get(self._box.post.remote(ray.cloudpickle.dumps(event)))

    def collect(self, timeout: float) -> list[Event]:
        """Return the events posted so far, waiting up to `timeout` seconds for the first."""
        return [pickle.loads(event) for event in ray.get(self._box.collect.remote(timeout))]

    def order(self, order: Order) -> None:
        """Send an order to every worker."""
        ray.get(self._box.order.remote(order))

    def orders(self) -> Iterator[Order]:
        index = 0
        while not isinstance(order := ray.get(self._box.await_order.remote(index)), Shutdown):
            yield order
            index += 1

    def close(self) -> None:
        ray.kill(self._box)
