"""Frees a training that the script has dropped, before the script builds its next model.

The guard's parts refer to each other and to the model, so only Python's collector can free them. It goes by
the number of objects and not by their size, and may not run for hours.
"""

import functools
import gc

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

_may_be_left = False


def expect_leftovers() -> None:
    """Have the collector run once, when the script next gives a module a parameter."""
    global _may_be_left
    _watch_new_parameters()
    _may_be_left = True


def free_leftovers() -> None:
    """Run the collector now, if a training may have been dropped since it last ran."""
    global _may_be_left
    if _may_be_left:
        _may_be_left = False
        gc.collect()


@functools.cache
def _watch_new_parameters() -> None:
    register_module_parameter_registration_hook(_on_new_parameter)


def _on_new_parameter(*_: object) -> None:
    if not torch.compiler.is_compiling():
        free_leftovers()
