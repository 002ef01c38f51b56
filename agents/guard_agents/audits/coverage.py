"""Parameters that get gradients, and that no optimizer trains."""

from guard.records import Incident, Kind, Settings
from guard_agents.audits.audit import Audit
from guard_agents.audits.finding import finding
from guard_agents.audits.movement.track import Track, look_at
from guard_agents.audits.unregistered import Unregistered, held_by_any_optimizer, unregistered_layers
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.step.runner import StepResult

_STEPS_TO_CONFIRM = 3


class OptimizerCoverage(Audit):
    """Picks its suspects at a window's first update, and clears those that something else then trains.

    That may be an optimizer that the guard was not given, or the script's own arithmetic.
    """

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._steps: int | None = None
        """Since the window's first update."""
        self._unheld: list[str] = []
        self._unregistered: list[Unregistered] = []
        self._has_searched_attributes = False
        self._tracks: dict[int, Track] = {}
        self._judged: set[str] = set()

    def open(self, step: int, settings: Settings) -> list[Incident]:
        self._steps = None
        return []

    def after_step(self, result: StepResult) -> list[Incident]:
        if self._steps is None:
            return self._pick_suspects(result) if result.verdict.landed else []
        self._steps += 1
        return self._confirm(result.context.index) if self._steps == _STEPS_TO_CONFIRM else []

    def _pick_suspects(self, result: StepResult) -> list[Incident]:
        watched, gradients = self._watched, result.context.gradients
        self._steps = 0
        optimizers = list(watched.optimizers.values())
        held = {watched.key_of[id(p)] for optimizer in optimizers for p in parameters_of(optimizer)}
        fed = {id(parameter) for reading in gradients.values() for parameter in reading.parameters}
        stepped = [optimizer for place, optimizer in enumerate(optimizers) if place in gradients]
        unfed = [watched.key_of[id(p)] for each in stepped for p in parameters_of(each) if id(p) not in fed]
        strays = [key for key in unfed if not watched.in_a_model(key)]
        trainable = [key for key, parameter in watched.parameters.items() if parameter.requires_grad]
        missing = [key for key in trainable if held and key not in held]
        if strays and missing:
            self._tracks = {}
            text = f"the optimizer holds {len(strays)} parameters that are not in the model, and lacks {{}}"
            advice = "If layers were replaced after it was built, build the optimizer last"
            return finding(watched, result.context.index, Kind.STALE_OPTIMIZER, missing, text, advice)
        self._unheld = [
            key for key in missing if key not in self._judged and watched.parameters[key].grad is not None
        ]
        if not self._has_searched_attributes:
            self._has_searched_attributes = True
            self._unregistered = unregistered_layers(watched)
        suspects = [watched.parameters[key] for key in self._unheld]
        suspects += [weight for layers in self._unregistered for weight in layers.weights]
        self._tracks = {id(weight): Track(weight) for weight in suspects}
        look_at(list(self._tracks.values()))
        return []

    def _confirm(self, step: int) -> list[Incident]:
        if not self._tracks:
            return []
        watched, untrained = self._watched, self._untrained()
        keys = [key for key in self._unheld if id(watched.parameters.get(key)) in untrained]
        text = "no optimizer holds {}, so they get gradients but are never updated"
        advice = "Add them to an optimizer, or set `requires_grad=False` if they are meant to be frozen"
        found = finding(watched, step, Kind.NOT_OPTIMIZED, keys, text, advice)
        hidden = [each for each in self._unregistered if untrained.issuperset(map(id, each.weights))]
        self._judged.update(self._unheld)
        self._unregistered = []
        self._tracks = {}
        return found + [each.warning(watched, step) for each in hidden[:1]]

    def _untrained(self) -> set[int]:
        """Return the ids of the suspects that have not moved, and that no live optimizer holds."""
        look_at(list(self._tracks.values()))
        still = {key for key, track in self._tracks.items() if not track.has_changed}
        return still - held_by_any_optimizer() if still else still
