"""Logs as people publish them: parts of a loss, dumps of settings, evaluations under headings, long files."""

import gzip
import json
import math
import tracemalloc

import pytest

from guard.config import GuardConfig
from guard.errors import UsageError
from guard.replay import Selection, read_log, replay
from guard.replay.logs import console, files, spool, statements


@pytest.fixture
def read(tmp_path):
    def read(content, **selection):
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(tmp_path / "log", Selection(**selection))

    return read


def losses(log):
    return [sample.loss for stretch in log.stretches for sample in stretch.samples]


def each(template, steps=range(3)):
    return "".join(template.format(step=step) + "\n" for step in steps)


@pytest.mark.parametrize(
    "content",
    [
        "epoch,train/box_loss,train/cls_loss,val/box_loss\n" + each("{step},1,{step}.5,9"),
        "key,value,step\n" + each("box_loss,1,{step}\ncls_loss,{step}.5,{step}"),
        each("iter {step} loss_box: 1.0 loss_cls: {step}.5"),
    ],
)
def test_the_parts_of_a_loss_are_added_up(read, content):
    log = read(content)
    assert losses(log) == [1.5, 2.5, 3.5] and "added up" in log.notes[0]


def test_a_total_among_the_parts_is_not_added_to_them(read):
    assert losses(read("step,box_loss,cls_loss,loss_sum\n" + each("{step},1,2,3"))) == [3, 3, 3]


def test_a_part_that_turns_blank_is_nan(read):
    log = read("step,box_loss,cls_loss\n" + each("{step},1,2", range(9)) + each("{step},1,", range(9, 13)))
    assert list(map(math.isnan, losses(log))) == [False] * 9 + [True] * 4


SETTINGS = {f"size_{number}": number for number in range(40)} | {"triplet_loss": 0.3}


@pytest.mark.parametrize(
    "dump",
    [
        "MODEL:\n" + "".join(f"  {key.upper()}: {value}\n" for key, value in SETTINGS.items()),
        "".join(f"{key} {value}\n" for key, value in SETTINGS.items()),
        json.dumps(SETTINGS, indent=2) + "\n",
        json.dumps(SETTINGS) + "\n",
    ],
)
def test_a_dump_of_settings_before_two_lines_of_training(read, dump):
    assert losses(read(dump + each("Epoch[1] Iteration[{step}0/436] Loss: {step}.5", (1, 2)))) == [1.5, 2.5]


@pytest.mark.parametrize(
    "heading", ["Eval epoch: {step}", "Validating after epoch {step}", "[Test] Epoch {step}"]
)
def test_losses_under_a_numbered_heading_of_an_evaluation(read, heading):
    log = read(each("Training epoch: {step}\n\tmean_loss: 2\n" + heading + "\n\tmean_loss: 9", range(6)))
    assert losses(log) == [2] * 6


def rows(steps, loss=lambda step: 2 + step % 7 / 100):
    return "".join(f"{step},{loss(step)},0.1\n" for step in steps)


HEADER = "step,loss,lr\n"
LONG_LOGS = {
    "plain": HEADER + rows(range(900)),
    "gzip": gzip.compress((HEADER + rows(range(900))).encode(), mtime=0),
    "utf-16": (HEADER + rows(range(900))).encode("utf-16"),
    "a title and a cut line": "My run\n" + HEADER + rows(range(900)) + "900,2",
    "a resume and a rise": HEADER
    + rows(range(600))
    + rows(range(500, 900), lambda step: 2 + (step > 700) * 9),
    "epochs": HEADER + rows([*range(300)] * 3),
    "ranks": HEADER + rows(sorted([*range(400)] * 3)),
    "newest first": HEADER + rows(range(900, 0, -1)),
    "blank in the middle": HEADER + rows(range(900), lambda step: "" if 300 < step < 600 else 2),
    "blank to the end": HEADER + rows(range(900), lambda step: "" if step > 500 else 2),
    "cells of two lines": "step,loss,note\n" + each('{step},2,"a\nb"', range(900)),
    "json lines": each('{{"step": {step}, "loss": 2}}', range(300)) + '{"step": 300, "lo',
    "no steps": "loss,lr\n" + "2,0.1\n" * 900,
    "console": each("step {step} | loss 2.{step} | lr 0.1", range(900)) + "step 900 | loss 3",
    "console with summaries": "".join(
        each("iter {step}: loss 2.{step}", range(start, start + 100))
        + f"saved at iter {start + 99}, loss 7\n"
        for start in range(0, 900, 100)
    ),
    "console with bars": "".join(
        f"Epoch {epoch}/9\n"
        + each(" 50%|##  | {step}/100 [00:01<00:01, 9it/s, loss=2.{step}]", sorted([*range(101)] * 2))
        for epoch in range(1, 10)
    ),
    "console with no steps": "loss 2.1\n" * 900,
}


@pytest.mark.parametrize("name", LONG_LOGS)
def test_a_log_read_in_pieces_is_the_same_as_when_read_whole(read, monkeypatch, name):
    def result():
        log = read(LONG_LOGS[name])
        stretches = [(stretch.resumes, list(stretch.samples)) for stretch in log.stretches]
        findings = [str(finding.incident) for finding in replay(log, GuardConfig())]
        return repr((log.format, log.points, stretches, log.notes, findings)), log.columns

    whole = result()
    monkeypatch.setattr(files, "PIECE_BYTES", 1000)
    monkeypatch.setattr(console, "LOSSES_IN_A_TABLE", 70)
    monkeypatch.setattr(spool, "BLOCK", 64)
    assert result() == whole


def test_two_runs_in_different_pieces_are_still_refused(read, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 9)
    with pytest.raises(UsageError, match="several runs"):
        read("run,step,loss\n" + each("a,{step},2", range(99)) + each("b,{step},2", range(99)))


def as_console(steps):
    return each("step {step} | loss 2.{step}", steps) + "saved at step 100, loss 7\n"


@pytest.mark.parametrize(("header", "lines"), [(HEADER, rows), ("", as_console)])
def test_memory_does_not_grow_with_the_length_of_a_log(tmp_path, monkeypatch, header, lines):
    monkeypatch.setattr(console, "LOSSES_IN_A_TABLE", 100)
    monkeypatch.setattr(statements, "_POSITIONS_COMPARED", 100)
    monkeypatch.setattr(files, "PIECE_BYTES", 4000)
    monkeypatch.setattr(spool, "BLOCK", 128)

    def peak(points):
        (tmp_path / "log").write_text(header + lines(range(points // 2)) + lines(range(100, points // 2)))
        tracemalloc.start()
        try:
            read_log(tmp_path / "log")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2000)
    assert peak(16_000) < 1.5 * peak(2000)


@pytest.mark.parametrize(
    "line",
    [
        "INFO:tensorflow:  name = crf_loss/transitions:0, shape = (10, 10)",
        "<tf.Variable 'nce_loss/bias:0' shape=(10,) dtype=float32>",
        'Tensor("total_loss:1", shape=(), dtype=float32)',
        "fetching output=loss:0",
    ],
)
def test_a_list_of_tensors_is_no_curve(read, line):
    with pytest.raises(UsageError):
        read(f"{line}\n" * 4)
