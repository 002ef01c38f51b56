"""A trainer's rank dies, and the survivor saves the model for the next start."""

import os
import signal

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

import guard
from tests.support.nodes import Nodes
from tests.support.ranks import Killed, on_ranks
from tests.support.trainers import Samples, bits

pytestmark = [pytest.mark.slow, pytest.mark.extra]


def fit(rank, kind, folder, *, is_guarded=True, dies=None):
    from tests.trainers import test_ranks

    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0}
    os.environ.update({name: str(value) for name, value in launch.items()}, TORCHELASTIC_RUN_ID="test")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    runs, steps = [], []

    def attach(trainer):
        config = {"checkpoint.every": 1000, "snapshot.memory": 0, "failover.time_share": 1}
        runs.append(is_guarded and guard.attach(trainer, "job", folder / "runs", config))

    class Dying(Samples):
        def __getitem__(self, place):
            if dies == "fetching" and rank == 1 and runs[0].index == 9:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(place)

    def before_update(*_):
        steps.append(is_guarded and runs[0].index)

    register_optimizer_step_pre_hook(before_update)
    model, *_ = getattr(test_ranks, f"train_{kind}")(folder / str(is_guarded), Dying(), attach)
    return bits(model), steps[0]


@pytest.mark.parametrize("kind", ["huggingface", "lightning"])
def test_it_goes_on_from_the_step_of_the_death(tmp_path, kind):
    nodes = Nodes("aa")
    assert nodes.start(lambda rank: fit(rank, kind, tmp_path, dies="fetching")) == [Killed] * 2
    resumed = nodes.start(lambda rank: fit(rank, kind, tmp_path))
    plain = on_ranks(2, lambda rank: fit(rank, kind, tmp_path, is_guarded=False))
    assert resumed == [(each, 9) for each, _ in plain]
