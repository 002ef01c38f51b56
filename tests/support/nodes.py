"""Real node services in this process, for ranks that are started by hand."""

import os
import sys

import cloudpickle

from guard.launch.memory_store import directory_for
from guard.launch.node_service import NodeService
from guard.records.base import new_id
from guard.runs.assignment import ASSIGNMENT_VARIABLE, Assignment
from tests.support.ranks import on_ranks


class Nodes:
    """Does what the launcher does for its services."""

    def __init__(self, of_rank):
        self.of_rank, self.services, self.names, self.attempt = of_rank, {}, {}, 0

    def start(self, function, *args):
        held = {node: service.labels() for node, service in self.services.items()}
        for node in {*self.of_rank} - self.services.keys():
            self.names[node] = f"test/{new_id()}"
            self.services[node] = NodeService(self.names[node], node)
        peers, ring = {node: service.call for node, service in self.services.items()}, sorted(self.services)
        for place, node in enumerate(ring):
            ranks = {rank for rank, other in enumerate(self.of_rank) if other == node}
            neighbour = ring[place - 1] if len(ring) > 1 else None
            self.services[node].route(peers, neighbour, directory_for(ranks, node, held))
        assignments = [
            Assignment(default_name="a", job="a", attempt=self.attempt, host=node, service=self.names[node])
            for node in self.of_rank
        ]
        self.attempt += 1
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        return on_ranks(len(self.of_rank), assigned, assignments, function, args, may_die=True)


def assigned(rank, assignments, function, args):
    os.environ[ASSIGNMENT_VARIABLE] = assignments[rank].model_dump_json()
    return function(rank, *args)
