"""Tells whether this training is a trial of a hyperparameter search. No such library is imported here."""

import os
import sys
import traceback

from guard_agents.model.heap import alive

_SET_FOR_A_TRIAL = ("WANDB_SWEEP_ID", "TUNE_ORIG_WORKING_DIR")
"""A W&B agent exports the first for each run of a sweep, and Ray Tune the second in each trial's process."""
_CALLING_A_TRIAL = ("optuna.", "sklearn.model_selection._search")
"""Modules that call the training in this process. Of scikit-learn, a cross-validation is no search."""


def is_in_a_search() -> bool:
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    if any(module.startswith(_CALLING_A_TRIAL) for module in callers):
        return True
    return any(map(os.environ.get, _SET_FOR_A_TRIAL)) or _has_asked_optuna_for_a_trial()


def _has_asked_optuna_for_a_trial() -> bool:
    """With `study.ask`, the script runs the trial itself. One that it has told the result of is over."""
    module = sys.modules.get("optuna.trial")
    if module is None:
        return False
    running = (module.TrialState.RUNNING,)
    trials = alive(module.Trial)
    studies = {id(trial.study): trial.study for trial in trials}
    unfinished = {
        (key, each.number)
        for key, study in studies.items()
        for each in study.get_trials(deepcopy=False, states=running)
    }
    return any((id(trial.study), trial.number) in unfinished for trial in trials)
