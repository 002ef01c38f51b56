"""`guard.watch` as a plain loop, which stands in for `guard` in a port's reference run.

With no skips it shows that a port is the same training as its plain script. With the skips that the guard has
reported, it is the run "over the data without that batch", which a guarded run must equal bit for bit.
"""

import json
import os
from types import SimpleNamespace


class watch:
    """Has the parts of a run that ports use. `SKIPS` holds the steps to leave out, by the run's name."""

    def __init__(self, *objects, name, config):
        self.state = {}
        self.index = 0
        self._epoch = 0
        self._skips = json.loads(os.environ["SKIPS"]).get(name, [])

    def train(self, step_fn, data, *, epochs, accumulate, on_epoch_end=None):
        while self._epoch < epochs:
            batches = data if accumulate == 1 else zip(*[iter(data)] * accumulate, strict=True)
            for batch in batches:
                if self.index not in self._skips:
                    yield self._step(step_fn(batch))
                self.index += 1
            if on_epoch_end is not None:
                on_epoch_end(self._epoch)
            self._epoch += 1

    def _step(self, returned):
        scalars = returned if isinstance(returned, dict) else {"loss": returned}
        metrics = {name: value.item() for name, value in scalars.items()}
        return SimpleNamespace(index=self.index, loss=metrics["loss"], metrics=metrics)
