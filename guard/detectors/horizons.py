"""How far the policy and the detectors look back, and how long they wait. None of these can be configured.

The policy counts steps. The detectors count points: a step of a live run, or a row of a log.
"""

PROGRESS_STEPS = 100
"""Training this far past every earlier fault refills the budget of remedies."""
RECENT_STEPS = 200
"""The window over which skips and retries are counted."""
SAME_FAULT_STEPS = 10
"""A fault this close to an earlier one is that fault coming back."""
ROLLBACK_MARGIN_STEPS = 10
"""How far before the onset a rollback for a lower rate goes. It doubles each time the fault comes back."""
NO_BASELINE_STEPS = 10
"""Before this step a run has no usual loss or gradient norm to compare a rise with."""
NO_TREND_STEPS = 20
"""Before this step no trend can show that the learning rate is too high, and starting over costs little."""
EARLY_STEPS = 200
"""Damage that shows within this many steps of a start is taken to have begun with it."""
PRUNING_LAG_STEPS = 20
"""A rise that begins this soon after the masks changed is put down to pruning."""

HISTORY_POINTS = 200
"""How many losses the detectors keep."""
PROBATION_POINTS = 100
"""After this many, no alarm is expected to blame a step, and a checkpoint of it can be called healthy."""
SAME_EPISODE_POINTS = 100
"""An alarm this soon after another belongs to the same episode, and is not raised."""
RISE_POINTS = 20
"""How long the loss must stay up to be a divergence."""
SHOCK_POINTS = 40
"""The same for a loss that shot up, came part of the way back, and has paused there."""
UNSTABLE_POINTS = 50
"""The same for a loss that swings wildly."""
RECOVERY_POINTS = 60
"""The same for a loss that is on its way back, or that follows a planned change."""
PLANNED_CHANGE_POINTS = 60
"""How long the loss may take to answer a warm-up, a warm restart or a pruning stage."""
