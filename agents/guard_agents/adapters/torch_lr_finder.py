"""torch-lr-finder's range test, whose linear mode cannot be told from a warm-up by its rates."""

from types import ModuleType

from guard_agents.frontends.unedited import hooks


def install(module: ModuleType) -> None:
    hooks.wrap(module.LRFinder, "range_test", hooks.leave_search_alone)
