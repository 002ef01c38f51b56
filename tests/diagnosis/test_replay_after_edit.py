"""A restore point that is made in mid-step holds the place in the data from before its fetch."""

from tests.support.training import NAN, Job, assert_same_bits, batches, mlp, once


def test_a_replay_from_an_edit_before_a_bad_batch_reads_the_right_batches(tmp_path):
    def edit_of(job):
        return lambda index: index == 4 and job.bare.fc1.reset_parameters()

    data = batches(12)
    data[5][0][0, 0] = NAN
    plain = Job(mlp)
    expected = plain.plain(data, without={5}, body=edit_of(plain))
    job, is_first = Job(mlp), once()
    job.after_update = lambda: job.run.index == 8 and is_first() and job.bare.fc2.weight.data.mul_(NAN)
    assert_same_bits(job.guarded(tmp_path, data, body=edit_of(job)), expected)
