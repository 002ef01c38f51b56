from guard.launch.placement import Demand, Node, place, room

NODES = [
    Node("a1", "a", {"CPU": 8, "GPU": 3}),
    Node("b1", "b", {"CPU": 8, "GPU": 3}),
    Node("c1", "c", {"CPU": 8}),
]


def test_a_worker_cannot_span_nodes():
    assert room(Demand(3, 3, {"GPU": 2}), NODES) == 2


def test_a_faulty_host_is_avoided_and_the_users_labels_are_kept():
    placement = place(Demand(2, 2, {"GPU": 1}), NODES, avoid=["a"])
    assert placement.label_selectors({"zone": "x"}) == [{"ray.io/node-id": "!in(a1)", "zone": "x"}] * 2


def test_a_faulty_host_is_used_when_the_job_does_not_fit_without_it():
    assert place(Demand(4, 4, {"GPU": 1}), NODES, avoid=["a"]).label_selectors(None) is None


def test_an_elastic_job_takes_the_room_there_is():
    assert place(Demand(2, 8, {"GPU": 1}), NODES, avoid=[]).workers == 6
    assert place(Demand(2, 8, {"GPU": 1}), NODES, avoid=["b"]).workers == 3
