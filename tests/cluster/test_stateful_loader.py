"""What a rollback and a restart do to torchdata's StatefulDataLoader."""

import pytest
from torch.utils.data import IterableDataset, TensorDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.training import NAN, Job, assert_same_bits, batches, once

EVERY_FIVE = {"checkpoint.every": 5}
ROWS = TensorDataset(*batches(1, size=96)[0])


class Stream(IterableDataset):
    reads = 0

    def __iter__(self):
        worker = get_worker_info()
        rows = range(worker.id, len(ROWS), worker.num_workers) if worker else range(len(ROWS))
        yield from self.read(rows)

    def read(self, rows):
        for row in rows:
            self.reads += 1
            yield ROWS[row]


class SeekableStream(Stream):
    done = 0

    def read(self, rows):
        for row in super().read(rows[self.done :]):
            self.done += 1
            yield row
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


LOADERS = {
    "shuffled": lambda: StatefulDataLoader(ROWS, 8, shuffle=True),
    "shuffled, workers": lambda: StatefulDataLoader(ROWS, 8, shuffle=True, num_workers=2),
    "stream": lambda: StatefulDataLoader(Stream(), 8),
    "seekable stream": lambda: StatefulDataLoader(SeekableStream(), 8),
    "seekable stream, workers": lambda: StatefulDataLoader(SeekableStream(), 8, num_workers=2),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("spoilt_after", [12, 18])
def test_a_rollback_gives_the_same_batches_again(tmp_path, kind, spoilt_after):
    expected = Job().plain(LOADERS[kind](), epochs=3)
    job, first_time = Job(), once()

    def spoil(index):
        if index == spoilt_after and first_time():
            job.bare.fc1.weight.data[0, 0] = NAN

    assert_same_bits(job.guarded(tmp_path, LOADERS[kind](), EVERY_FIVE, spoil, epochs=3), expected)
    assert job.actions == ["rollback"]


@pytest.mark.parametrize(("stream", "batches_read"), [(SeekableStream, 2), (Stream, 10)])
def test_only_a_stream_with_no_state_of_its_own_is_read_again_on_a_restart(tmp_path, stream, batches_read):
    expected = Job().plain(StatefulDataLoader(stream(), 8), steps=10)
    Job().guarded(tmp_path, StatefulDataLoader(stream(), 8), steps=8)
    loader = StatefulDataLoader(stream(), 8)
    assert_same_bits(Job().guarded(tmp_path, loader, steps=10), expected)
    assert loader.dataset.reads == 8 * batches_read
