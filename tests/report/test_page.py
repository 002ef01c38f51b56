"""The page, for histories that are awkward to bring about."""

import json
import math

import pytest

from guard.records import Evidence, Fault, Kind, Overrides, Remedy
from guard.report import curves
from guard.report.branches import branches_of
from guard.report.page import MOST_ROWS, render_page
from guard.report.summary import summarise
from guard.wire.messages import History
from tests.support.coordinators import checkpoint, incident, step_report
from tests.support.pages import Page

MARKUP = """</title></svg></style><script>alert(1)</script><img src=x onerror="a" '>{{ 7*7 }}&amp;"""


def page_of(state=None, **fields):
    usual = {"name": "gpt", "run_id": "id", "steps": [step_report(step) for step in range(10)]}
    return Page(render_page(summarise(History(**usual | fields), state)))


def rollback(to, **settings):
    where = {"seen_at": to, "onset": to, "from_step": to}
    return Remedy(kind="divergence", actions=["rollback"], rolled_back=True, settings=settings, **where)


def test_users_text_stays_text_and_the_page_loads_nothing():
    places = dict.fromkeys(("where", "operation", "source", "host"), MARKUP)
    halt = incident(5, message=f"{MARKUP} `{MARKUP}`\n{MARKUP}", actions=["halt"], **places)
    page = page_of(
        name=MARKUP,
        run_id=MARKUP,
        outcome="halted",
        incidents=[halt, incident(6, message=f"an odd ` {MARKUP}")],
        faults=[Fault(incident=halt, evidence=Evidence(onset=5, parameters=[MARKUP]))],
        checkpoints=[checkpoint(3, "rejected", name=MARKUP, reason=MARKUP)],
        overrides=Overrides(remedies=[rollback(8, dense=[MARKUP])]),
    )
    for part, times in (("header", 3), ("dl", 1), ("svg", 4), ("table", 2), ("footer", 1)):
        assert page.texts(part)[0].count(MARKUP) == times, part
    assert sum(text.count(MARKUP) for text in page.texts("article")) == 9
    assert not {tag for tag, *_ in page.elements} & {"script", "img", "link", "iframe", "a"}
    assert not {name for _, attributes, _ in page.elements for name in attributes} & {
        "src",
        "href",
        "onerror",
    }
    assert not any(word in page.texts("style")[0] for word in ("url(", "@import"))


@pytest.mark.parametrize(
    ("state", "incidents", "header"),
    [
        ("finished", [], "Finished after step 9"),
        ("lost", [], "Lost at step 9 The job went silent"),
        (None, [], "State unknown at step 9 No outcome is on record"),
        ("running", [incident(3, actions=["halt"])], "Running at step 9"),
        ("running", [incident(3, actions=["skip"])], "Running at step 9 The last incident was at step 3."),
        (
            "finished",
            [incident(3, actions=["rollback"]), incident(5, actions=["skip"]), incident(7)],
            "Finished after step 9 The last remedy was at step 3. The loss is NaN",
        ),
        (
            "stopped",
            [incident(9, Kind.COMMAND, actions=["halt"])],
            "Stopped after step 9 An operator or the script ended it",
        ),
    ],
)
def test_the_header_tells_the_state_now_and_the_gravest_incident(state, incidents, header):
    assert page_of(state, incidents=incidents).texts("header")[0].startswith(f"Run gpt {header}")


def test_an_operators_order_is_not_shown_as_a_halt_or_a_lower_rate():
    orders = [incident(4, Kind.COMMAND, actions=actions) for actions in ([], ["lower_lr"], ["halt"])]
    page = page_of("stopped", incidents=orders)
    assert {"refused", "set lr", "stop"} <= set(page.texts("span"))
    assert "Incidents 3 1 change of settings, 1 stop, 1 warning" in page.texts("dl")[0]


def test_a_flood_of_lesser_incidents_buries_no_rollback_and_the_page_stays_small():
    skips = [incident(step, actions=["skip"], where=f"layer{step % 500}") for step in range(1, 10_000)]
    history = History(
        name="gpt",
        run_id="id",
        incidents=[incident(0, Kind.DIVERGENCE, actions=["rollback"], time=1.0), *skips],
        steps=[step_report(step, loss=2 + math.sin(step), grad_norm=1.0) for step in range(20_000)],
    )
    html = render_page(summarise(history))
    entries = Page(html).texts("article")
    assert len(entries) == MOST_ROWS
    assert entries[-1].startswith("Step 0: divergence rollback")
    assert "301 lesser or older entries are left out" in html
    assert len(html) < 400_000


def test_values_that_are_not_finite_give_a_page_and_strict_json():
    steps = [step_report(0, loss=math.nan, grad_norm=math.inf), step_report(1, loss=-math.inf)]
    assert "no finite values" in page_of(steps=steps).texts("text")
    text = summarise(History(name="gpt", run_id="id", steps=steps)).model_dump_json()
    assert json.loads(text, parse_constant=pytest.fail)["branches"][0]["loss"] == ["NaN", "-Infinity"]


def test_an_abandoned_explosion_does_not_press_the_kept_curve_flat():
    exploding = [step_report(step, loss=3.0 if step < 5 else 100.0**step) for step in range(10)]
    again = [step_report(step, revision=1, loss=2.0) for step in range(4, 10)]
    page = page_of(steps=exploding + again, overrides=Overrides(remedies=[rollback(4)]))
    title, *ticks, _ = page.texts("text")
    assert title == "Loss"
    assert {"2", "3", "4"} <= set(ticks)
    assert max(map(float, ticks)) < 10


def test_a_deeper_rollback_abandons_what_an_earlier_one_had_kept():
    lines = [range(10), range(4, 12), range(2, 5)]  # a restore point may be older than what was asked for
    steps = [
        step_report(step, revision=number, loss=number) for number, line in enumerate(lines) for step in line
    ]
    branches = branches_of(steps, Overrides(remedies=[rollback(6), rollback(3)]))
    assert [(branch.abandoned, branch.step, branch.loss) for branch in branches] == [
        (False, (0, 1, 2, 3, 4), (0, 0, 2, 2, 2)),
        (True, (6, 7, 8, 9), (0, 0, 0, 0)),
        (True, tuple(range(3, 12)), (0, *[1] * 8)),
    ]


def test_the_kept_curve_has_a_gap_where_abandoned_steps_were_not_trained_again():
    steps = [step_report(step, revision=int(step >= 6)) for step in range(10)]
    branches = branches_of(steps, Overrides(remedies=[rollback(3)]))
    kept, _ = curves._lines(branches, [branch.loss for branch in branches])
    assert [step for step, loss in zip(kept.xs, kept.ys, strict=True) if math.isnan(loss)] == [3]
