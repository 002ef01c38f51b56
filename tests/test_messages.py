"""The layout of an incident's message."""

import pytest

from guard.records import Incident, Kind
from guard.text.messages import compose, parse


def test_lines_come_in_one_order_whoever_adds_them_first():
    message = compose("the loss is NaN", advice="check the data", action="skipped the batch")
    message = compose(message, where="train.py:7", evidence=["other batches pass", "", "last.pt is whole"])
    assert message.splitlines() == [
        "the loss is NaN.",
        "  Where:    train.py:7",
        "  Evidence: Other batches pass. last.pt is whole.",
        "  Action:   Skipped the batch.",
        "  Next:     Check the data.",
    ]


def test_a_stack_and_the_indents_under_a_label_survive_an_addition():
    stack = 'Stack of rank 0:\n  File "train.py", line 3\n  Next: not a label'
    places = "rank 0 at train.py:3\n  barrier()"
    message = compose(compose(f"The job hangs.\n{stack}", where=places), cause="a deadlock")
    assert parse(message) == ("The job hangs.", {"Where": places, "Likely cause": "A deadlock."}, stack)


@pytest.mark.parametrize("old", ["", "the loss exploded. Rolled back.", "Rank 1 was lost:\n  File x\nError"])
def test_a_message_without_labels_is_shown_as_it_was_stored(old):
    incident = Incident(step=3, kind=Kind.DIVERGENCE, message=old)
    assert str(incident) == f"step 3: {old}"
    assert incident.headline == old.partition("\n")[0] and parse(old).lines == {}
