"""Compiled code and modules can be stepped in around, and nothing recompiles."""

from functools import partial
from types import FunctionType

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from guard_agents.model.heap import alive
from guard_agents.torch_internals import interception


def test_a_compiled_function_is_found_and_intercepted():
    graphs, seen = [], []
    compiled = torch.compile(lambda x: x * 3, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(torch.ones(1))
    found = interception.compiled_functions(partial(alive, FunctionType), [])
    (function,) = [each for each in found if each.wrapper is compiled]
    function.intercept(lambda *_: interception.is_called_from([function]), lambda *call: seen.append(call))
    compiled(torch.ones(1))
    function.release()
    compiled(torch.ones(1))
    assert seen == [(True, 3)] and len(graphs) == 1 and not interception.has_cuda_graphs()


def test_a_modules_call_is_intercepted():
    module = nn.Identity()
    interception.intercept_module(module, lambda x: interception.call_module(module, x) + 1)
    assert module(1) == 2 and not interception.can_intercept(module)
    interception.release_module(module)
    assert module(1) == 1 and interception.can_intercept(module)


def test_a_mode_is_switched_beneath_the_scripts_own():
    ours, theirs = TorchFunctionMode(), TorchFunctionMode()
    with theirs:
        interception.switch_mode(ours, on=True)
    assert _get_current_function_mode_stack() == [ours]
    interception.switch_mode(ours, on=False)
    assert _get_current_function_mode_stack() == []
