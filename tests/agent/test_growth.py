"""Costs that must not grow faster than the job. They are counted, never timed."""

import sys

import torch
from torch import nn

from guard.runs.run_folder import RunFolder
from guard_agents.diagnosis import probe, repro_files
from guard_agents.model.watched import Watched
from tests.support.training import NAN, Job, batches, mlp


def counting(monkeypatch, owner, name, size=lambda *_: 1):
    sizes, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: sizes.append(size(*args)) or original(*args))
    return sizes


def test_the_probe_is_linear_in_the_number_of_tensors(monkeypatch):
    read = counting(monkeypatch, probe, "_bad_value_in", lambda tensor: tensor.numel())

    def cost(count):
        """Python's calls, and the elements that were read."""
        weights, inputs, calls = (
            nn.ParameterList(torch.ones(3) for _ in range(count)),
            torch.full((3,), NAN),
            [0],
        )
        tracer = probe.Probe(Watched([weights]), inputs)

        def step():
            loss = (torch.stack(list(weights)) @ inputs).sum()
            loss.backward(torch.ones(()))  # so that the derivatives are followed too
            nn.utils.clip_grad_norm_(weights.parameters(), 1.0, foreach=True)
            return loss

        def note(*_):
            calls[0] += 1

        read.clear()
        sys.setprofile(note)
        try:
            loss = tracer.run(step)
        finally:
            sys.setprofile(None)
        assert tracer.culprit(loss, or_latest=False).phase == "input"
        return calls[0], sum(read)

    cost(1)  # which pays for the imports
    for few, many in zip(cost(30), cost(300), strict=True):
        assert many <= 10 * few


def test_the_derivatives_of_a_nan_loss_are_not_read_and_its_origin_is_named(monkeypatch):
    read = counting(monkeypatch, probe, "_bad_value_in")
    model, (inputs, _) = mlp(), batches(1)[0]
    tracer, reads = probe.Probe(Watched([model]), inputs), []

    def step():
        loss = (model(inputs).mean() - 100).log()
        reads.append(len(read))
        loss.backward()
        reads.append(len(read))
        return torch.zeros(())

    assert tracer.culprit(tracer.run(step), or_latest=False).operation == "log"
    assert reads[1] - reads[0] <= 3


def test_a_gradient_that_is_mended_in_place_is_not_blamed():
    weight = nn.ParameterList([torch.zeros(3)])
    tracer = probe.Probe(Watched([weight]), None)

    def mend(gradient):
        gradient.view(-1)
        return gradient.nan_to_num_()

    def step():
        (shifted := weight[0] + 0).register_hook(mend)
        (loss := (shifted.sqrt() * 0).sum()).backward()
        return loss

    assert tracer.culprit(tracer.run(step), or_latest=False) is None


def test_many_skips_neither_rewrite_the_record_nor_list_their_files_each_time(tmp_path, monkeypatch):
    written = counting(monkeypatch, RunFolder, "write_record", lambda _, record: len(record.incidents))
    listings = counting(monkeypatch, repro_files.reproductions, "list_files")
    monkeypatch.setattr("guard_agents.control.record_writer._ROUND_SECONDS", 600)
    monkeypatch.setattr("guard_agents.control.record_writer._UNWRITTEN_SHARE", 0.5)
    job, data = Job(mlp), batches(160)
    for inputs, _ in data[2::4]:
        inputs[0, 0] = NAN
    job.guarded(tmp_path, data, {"max_skip_share": 0.5})
    assert job.actions == ["skip"] * 40
    assert sum(written) <= 5 * 40 and len(listings) == 1
    assert RunFolder(tmp_path, "job").read_record().incidents == tuple(job.incidents)
