"""Takes back a step whose update was vetoed. The weights are never copied for this."""

from collections.abc import Container
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import torch

from guard_agents.model.carried import CarriedTensors
from guard_agents.model.counters import ModuleNumbers
from guard_agents.model.state_tree import group_settings, restore_group_settings
from guard_agents.model.watched import SMALL_ELEMENTS, Watched
from guard_agents.step.buffer_habits import BufferHabits
from guard_agents.tensors.cuda_graphs import is_overwritten
from guard_agents.tensors.rng import RngState
from guard_agents.tensors.subclasses import is_wrapper, leaves
from guard_agents.tensors.trees import cloned, copy_tree, same, tensors_in
from guard_agents.torch_internals.modules import own_buffers
from guard_agents.torch_internals.optimizers import forget_unscaling, scaler_state, set_scaler_state
from guard_agents.torch_internals.tensors import foreach_copy, versions

_requires_grad = attrgetter("requires_grad")


class Undo:
    """Holds what is cheap to copy, as it was before the current step."""

    def __init__(self, watched: Watched, user_state: dict[str, Any]) -> None:
        self._watched = watched
        self._user_state = user_state
        self._copies: list[torch.Tensor] = []
        self._sizes: list[Any] = []
        self._light: dict[str, Any] | None = None
        self._captures = 0
        self._wants_survey = True
        self.numbers = ModuleNumbers(watched)
        self._carried = CarriedTensors(watched, self.numbers if watched.with_schedule else None)
        self._habits = None if watched.with_schedule else BufferHabits(watched)

    def reassess(self) -> None:
        """Decide anew which objects are light enough to copy on every step."""
        self._wants_survey = True
        self._light = None

    def capture_for_step(self) -> None:
        """Copy what a skip takes back. Where the script owns the schedule, that is only the buffers."""
        if self._watched.with_schedule:
            self.capture()
        else:
            with torch.set_grad_enabled(False):
                self._capture_buffers()

    @torch.no_grad()
    def capture(self) -> None:
        watched = self._watched
        is_surveyed = self._capture_buffers()
        if self._light is None or is_surveyed or not watched.with_schedule:
            self._light = {name: thing for name, thing in watched.others.items() if is_light(thing)}
        self.rng = RngState.capture(watched.device)
        self.groups = [
            copy_tree(group_settings(each), cloned, same) for each in watched.optimizers_and_parts()
        ]
        self._objects = {name: copy_tree(thing.state_dict(), cloned) for name, thing in self._light.items()}
        self._scales = [scaler_state(scaler) for scaler in watched.scalers.values()]
        self._user_values = copy_tree(self._user_state, cloned)
        large = [buffer for buffer in self._buffers.values() if buffer.numel() > SMALL_ELEMENTS]
        self._trained = list(filter(_requires_grad, watched.parameters.values()))
        self._frozen = list(filterfalse(_requires_grad, watched.parameters.values()))
        self._uncopied = [*watched.parameters.values(), *large]
        self.note_versions()

    def _capture_buffers(self) -> bool:
        """Return whether the modules' attributes were surveyed anew."""
        watched = self._watched
        self._captures += 1
        if self._habits is not None:
            self._habits.before_step()
        is_surveyed = self._wants_survey or self._captures.bit_count() == 1  # some state appears with use
        self._wants_survey = False
        if is_surveyed:
            self._carried.survey(everywhere=self._captures == 1)
        self._carried.capture(with_values=is_surveyed)
        self._slots, self._buffers = watched.buffer_slots, watched.buffers()
        small = [buffer for buffer in self._buffers.values() if buffer.numel() <= SMALL_ELEMENTS]
        self._small = [part for each in small for part in (leaves(each) if is_wrapper(each) else (each,))]
        self._copy_small_buffers()
        return is_surveyed

    def accept_new_attributes(self) -> None:
        """What a hook has set up is no trace: the steps to come may need it."""
        self._carried.accept_new()

    def note_versions(self) -> None:
        """Take the guard's own writes so far as given."""
        self._versions = versions(self._uncopied)

    def _copy_small_buffers(self) -> None:
        sizes = [(buffer.shape, buffer.dtype, buffer.layout) for buffer in self._small]
        if sizes != self._sizes:
            self._copies, self._sizes = [cloned(buffer) for buffer in self._small], sizes
        elif self._small:
            foreach_copy(self._copies, self._small)

    @property
    def suffices(self) -> bool:
        """Whether the step left alone all that was not copied, as far as PyTorch's version counters tell."""
        all_light = self._light is not None and len(self._light) == len(self._watched.others)
        return all_light and self._carried.can_put_back and versions(self._uncopied) == self._versions

    @torch.no_grad()
    def restore_buffers(self) -> None:
        """And the tensors that modules carry in plain attributes."""
        self._watched.reshard()
        for key, changes in self._carried.changes().items():
            self._carried.put_back(key, list(changes))
        left_alone = self._watched.scripts_buffers()
        for key, (module, name) in self._slots.items():
            if id(own_buffers(module).get(name)) in left_alone:
                continue
            if key in self._buffers or name in own_buffers(module):
                own_buffers(module)[name] = self._buffers.get(key)
        for buffer, saved in zip(self._small, self._copies, strict=True):
            if id(buffer) in left_alone:
                continue
            if buffer.shape != saved.shape or buffer.dtype != saved.dtype or is_overwritten(buffer):
                buffer.data = saved.clone()
            elif buffer.layout is not torch.strided or not torch.equal(buffer, saved):
                buffer.copy_(saved)  # only if need be: an expanded or inference tensor takes no writes

    @torch.no_grad()
    def apply(self, *, with_rng: bool = True) -> None:
        watched = self._watched
        self.restore_buffers()
        self.apply_groups(self.groups)
        for name, state in self._objects.items():
            watched.others[name].load_state_dict(copy_tree(state, cloned))
        for scaler, scales in zip(watched.scalers.values(), self._scales, strict=True):
            set_scaler_state(scaler, scales)
        self._restore_user_state()
        for parameter in [*filterfalse(_requires_grad, self._trained), *filter(_requires_grad, self._frozen)]:
            parameter.requires_grad_(not parameter.requires_grad)
        clear_gradients(watched)
        if with_rng:
            self.rng.restore(watched.device)
        self.note_versions()

    def _restore_user_state(self) -> None:
        """Equal values are left in place, so that the user's references to them stay alive."""
        state, saved = self._user_state, self._user_values
        for key in state.keys() - saved.keys():
            del state[key]
        for key, value in saved.items():
            if key not in state or _differs(state[key], value):
                state[key] = copy_tree(value, cloned)

    def apply_groups(self, groups: list[Any]) -> None:
        for optimizer, saved in zip(self._watched.optimizers_and_parts(), groups, strict=False):
            restore_group_settings(optimizer, saved)


@torch.no_grad()
def clear_gradients(watched: Watched, spared: Container[int] = ()) -> None:
    """Zeroed and not dropped, as code that uses `set_to_none=False` would have left them."""
    for parameter in watched.parameters.values():
        if parameter.grad is not None and id(parameter) not in spared:
            parameter.grad = None if parameter.grad.is_sparse else parameter.grad.detach().zero_()
    for scaler in watched.scalers.values():
        forget_unscaling(scaler)


def is_light(thing: Any) -> bool:
    """Whether its state is cheap enough to copy on every step."""
    return sum(tensor.numel() for _, tensor in tensors_in(thing.state_dict())) <= SMALL_ELEMENTS


def _differs(left: Any, right: Any) -> bool:
    try:
        return bool(left != right)
    except (RuntimeError, ValueError, TypeError):  # tensors compare element by element, if at all
        return True
