from ray.train import ScalingConfig

from guard.launch.placement import Node, place, room

NODES = [
    Node("a1", "a", {"CPU": 8, "GPU": 3}),
    Node("b1", "b", {"CPU": 8, "GPU": 3}),
    Node("c1", "c", {"CPU": 8}),
]


def on_gpus(workers, **options):
    return ScalingConfig(num_workers=workers, use_gpu=True, **options)


def test_a_worker_cannot_span_nodes():
    assert room(on_gpus(3, resources_per_worker={"GPU": 2}), NODES) == 2


def test_a_faulty_host_is_avoided_and_the_users_labels_are_kept():
    scaling = place(on_gpus(2, label_selector={"zone": "x"}), NODES, avoid=["a"])
    assert scaling.label_selector == [{"ray.io/node-id": "!in(a1)", "zone": "x"}] * 2


def test_a_faulty_host_is_used_when_the_job_does_not_fit_without_it():
    assert place(on_gpus(4), NODES, avoid=["a"]).label_selector is None


def test_an_elastic_job_takes_the_room_there_is():
    assert place(on_gpus((2, 8)), NODES, avoid=[]).num_workers == 6
    assert place(on_gpus((2, 8)), NODES, avoid=["b"]).num_workers == 3
