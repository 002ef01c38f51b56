"""The choice of a worker's device. Four GPUs are played by a stand-in for `torch.accelerator`."""

import pytest
import torch

import guard
from guard.errors import UsageError
from guard.launch.gpus import visible_gpus
from guard.runs.assignment import ASSIGNMENT_VARIABLE, Assignment
from guard.system.device_errors import GpuUnavailable
from guard_agents.comm.devices import local_device


class FourGpus:
    def __init__(self):
        self.index = 0

    def is_available(self):
        return True

    def current_accelerator(self):
        return torch.device("cuda")

    def device_count(self):
        return 4

    def current_device_index(self):
        return self.index

    def set_device_index(self, index):
        self.index = index


@pytest.fixture
def assign(monkeypatch):
    def assign(**fields):
        assignment = Assignment(default_name="a", job="j", **fields)
        monkeypatch.setenv(ASSIGNMENT_VARIABLE, assignment.model_dump_json())

    return assign


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch, "accelerator", FourGpus())
    return torch.accelerator


@pytest.mark.parametrize(
    ("fields", "device"),
    [
        ({}, "cuda:1"),
        ({"gpus": 2, "device_index": 2}, "cuda:2"),
        ({"gpus": 0.5, "device_index": 0}, "cuda:0"),
        ({"gpus": 0}, "cpu"),
    ],
)
def test_a_worker_takes_the_device_that_it_was_given(gpus, assign, fields, device):
    assign(**fields)
    assert local_device() == torch.device(device)


def test_a_device_that_the_script_chose_is_kept(gpus):
    gpus.set_device_index(2)
    assert local_device() == torch.device("cuda:2")


@pytest.mark.parametrize(("is_built", "error"), [(False, UsageError), (True, GpuUnavailable)])
def test_a_worker_that_was_given_a_gpu_does_not_fall_back_to_the_cpu(assign, monkeypatch, is_built, error):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    assign(gpus=1, device_index=0)
    with pytest.raises(error, match="was given a GPU"):
        guard.prepare(torch.nn.Linear(1, 1))


def test_each_ranks_gpus_lie_side_by_side():
    assert visible_gpus([("2", "11"), ("10", "3")]) == ["2", "11", "10", "3"]
    assert visible_gpus([("5",), ("5",), ("4",)]) == ["5", "4"]
