"""Console output holds more than the curve. Whatever is printed around it, the same losses are read."""

import csv
import io
import json
import math

import pytest

from guard.errors import UsageError
from guard.replay import Selection, read_log
from guard.replay.logs.console import prints_losses

EPOCHS, BATCHES = 4, 3
LOSSES = [round(3 - point / 8, 3) for point in range(EPOCHS * BATCHES)]
GLOG = "I0412 09:15:02.{n:06d} 7731 solver.cpp:228] "
BAR = "{i}0%|██▏  | {i}/30 [00:0{e}<00:07,  4.1{unit}"


def printed(step, after_epoch="", before_epoch="", opening="", closing=""):
    """`n` is the step, `e` the epoch and `i` the step within it."""
    lines = [opening]
    for point, loss in enumerate(LOSSES):
        epoch, batch = divmod(point, BATCHES)
        fields = {"n": 10 * point + 10, "e": epoch + 1, "i": 10 * batch + 10, "loss": loss}
        fields["unit"] = "it/s" if point % 2 else "s/it"
        parts = [before_epoch * (batch == 0), step, after_epoch * (batch == BATCHES - 1)]
        lines += [part.format(**fields) for part in parts]
    return "".join(f"{line}\n" for line in [*lines, closing] if line)


STEP = "step {n} loss {loss}"
LOGS = {
    "tag in front": printed(f"[TRAIN] {STEP}\n[VALID] step {{n}} loss 9"),
    "tag on evaluation only": printed(f"{STEP}\nEval step {{n}} loss 9\nEval step {{n}} loss 8"),
    "tag as a field": printed(f"{STEP} split=train\nstep {{n}} loss 9 split=val"),
    "tag behind": printed(f"{STEP}\nstep {{n}} loss 9 (test)"),
    "bare tag behind": printed(f"{STEP} train\nstep {{n}} loss 9 test"),
    "tag in the name": printed("step {n} loss (val): 9 loss (train): {loss}"),
    "tag in a heading": printed("Epoch {e} step {i} loss {loss}", "Validating...\nEpoch {e} step 10 loss 9"),
    "heading with nothing under it": printed("Epoch {e} step {i} loss {loss}\nEvaluating..."),
    "a time per step": printed("[{i}/30] epoch {e} loss {loss} | time per step: 3{e}0.5 ms"),
    "an average step": printed("Epoch {e} batch {i} loss {loss} avg step 3{e}0.5 ms"),
    "the best loss": printed("step {n} | best loss 0.1 | loss {loss}"),
    "a rank in front": printed("[0] step {n} loss {loss}"),
    "a bar of its own": printed("\rstep {n} [=>   ] loss 9\rstep {n} [=====] loss {loss}"),
    "tag that we do not know": printed(f"[train] {STEP}\n[probe] step {{n}} loss 9"),
    "tag in a logger's name": printed(f"fit.py:3] {STEP}\nrun_eval.py:8] step {{n}} loss 9"),
    "tag in Chinese": printed(f"训练 {STEP}\n验证 step {{n}} loss 9"),
    "both on a line": printed("step {n} | Val: loss 9 | Train: loss {loss}"),
    "another metric's tag": printed("step {n} | val acc 0.5 | loss {loss}"),
    "a host called dev": printed(f"dev-box /home/test/fit.py {STEP}"),
    "summary with a step": printed(STEP, "finished step {n}, loss 99"),
    "summary without one": printed("Epoch {e} batch {i} loss {loss}", "Epoch {e} loss 99"),
    "optional field": printed(STEP).replace("step 50 ", "step 50 skipped 1 "),
    "warning in front": printed(STEP).replace("step 50 ", "UserWarning: slow loader step 50 "),
    "printed twice": printed(f"INFO:root:{STEP}\n{STEP}"),
    "caffe": printed(
        f"{GLOG}Iteration {{n}} (2.5 iter/s, 4s/10 iters), loss = {{loss}}\n"
        f"{GLOG}    Train net output #0: loss = 7 (* 1 = 7 loss)\n{GLOG}Iteration {{n}}, lr = 0.01",
        f"{GLOG}Iteration {{n}}, Testing net (#0)\n{GLOG}    Test net output #1: loss = 9 (* 1 = 9 loss)",
    ),
    "absl": printed(
        GLOG + "[{n}] global_step={n}, loss={loss}", opening=GLOG.format(n=0) + "Making the step"
    ),
    "estimator": printed("INFO:tensorflow:loss = {loss}, step = {n}\nINFO:tensorflow:global_step/sec: 9"),
    "tutorial": printed("[{e}, {i:5d}] loss: {loss}", closing="Finished Training"),
    "quickstart": printed("loss: {loss}  [{i:5d}/   30]", "Test Error:\n Avg loss: 9", "Epoch {e}\n-----"),
    "timm": printed("Train: {e} [{i:4d}/30 ( 33%)]  Loss: {loss} (9.0)", "Test: [   0/7]  Loss:  9 (9)"),
    "torchvision": printed(
        "Epoch: [{e}]  [{i}/30]  eta: 0:01:08  loss: {loss} (9.0)",
        "Averaged stats: loss: 8 (9)\nTest:  [0/7]  loss: 9\n* Acc@1 70.1 Acc@5 90.2 loss 9",
    ),
    "mmengine": printed("Epoch(train) [{e}][{i}/30]  loss: {loss}", "Epoch(val) [{e}][7/7]  loss: 9"),
    "fairseq": printed(
        "| INFO | train_inner | epoch 00{e}:  {i} / 30 loss={loss}, num_updates={n}",
        "| INFO | valid | epoch 00{e} | loss 9 | num_updates {n}\n"
        "| INFO | train | epoch 00{e} | loss 8 | num_updates {n}",
    ),
    "another loader's length": printed("Epoch {e} [{i}/30] loss {loss}", "Epoch {e} [7/7] loss 9"),
    "tqdm": printed(
        f"\rEpoch {{e}}: {BAR}, loss=9]\rEpoch {{e}}: {BAR}, loss={{loss}}]",
        f"\rValidating: {BAR}, loss=9]",
        "\rEpoch {e}:   0%|     | 0/30 [00:00<?, ?it/s, loss=nan]",
    ),
    "printed over a bar": printed(f"\r{BAR}]{{{{'loss': {{loss}}, 'step': {{n}}}}}}"),
    "colours": printed("\x1b[32mstep: \x1b[1m{n}\x1b[0m  \x1b[31mloss:  {loss}\x1b[0m"),
    "json after a prefix": printed('09:15 INFO {{"step": {n}, "loss": {loss}}}'),
    "decimal commas": printed("step {n}; loss {loss}").replace(".", ","),
    **{
        wrapper: printed("{{'step': np.int64({n}), 'loss': " + wrapper + "}}")
        for wrapper in (
            "np.float32({loss})",
            "tensor([{loss}], grad_fn=<MeanBackward0>)",
            "Array({loss}, dtype=float32)",
            "<tf.Tensor: shape=(), dtype=float32, numpy={loss}>",
            "'{loss}'",
        )
    },
}


def by_spreadsheet(text, split):
    rows = [line.split(",") if split else [line] for line in text.splitlines()]
    width, file = max(map(len, rows)), io.StringIO()
    csv.writer(file).writerows(row + [""] * (width - len(row)) for row in rows)
    return file.getvalue().encode("utf-8-sig")


SAVED = {
    "as it is": str.encode,
    "by PowerShell": lambda text: "\r\n".join(text.splitlines()).encode("utf-16"),
    "as one column": lambda text: by_spreadsheet(text, split=False),
    "as cells": lambda text: by_spreadsheet(text, split=True),
    "from a web page": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(text, save=str.encode, **selection):
        (tmp_path / "log").write_bytes(save(text))
        return read_log(tmp_path / "log", Selection(**selection))

    return read


def losses(log):
    return [[sample.loss for sample in stretch.samples] for stretch in log.stretches]


def test_a_column_that_names_the_set_tells_the_splits_apart(read):
    rows = printed("{n},train_set,{loss}", "{n},val_set,9", opening="step,dataset,loss")
    assert losses(read(rows)) == [LOSSES]


def test_a_heading_holds_for_all_lines_under_it_that_have_no_step(read):
    text = printed("loss: {loss}", "Validation\nloss: 9\nloss: 8", "Epoch {e}\nTraining")
    assert losses(read(text)) == [LOSSES]


@pytest.mark.parametrize(
    ("header", "row", "nan"),
    [
        ("", "step {n} | loss {loss} | best_val_loss 1.2", "nan"),
        ("step,loss,val_loss", "{n},{loss},1.2", "nan"),
        ("step,loss,val_loss", "{n},{loss},1.2", ""),
        ("epoch,batch,loss,lr", "{e},{i},{loss},0.1", ""),
    ],
)
def test_a_nan_tail_is_read_beside_a_carried_result_and_across_epochs(read, header, row, nan):
    rows = [row.format(n=n, e=n // 10, i=n % 10, loss=2.5 if n < 20 else nan) for n in range(40)]
    (curve,) = losses(read("\n".join([header, *rows])))
    assert list(map(math.isnan, curve)) == [False] * 20 + [True] * 20


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", LOGS)
def test_only_the_training_curve_is_read(read, name, saved):
    log = read(LOGS[name], SAVED[saved])
    assert losses(log) == [LOSSES] and log.points == len(LOSSES)
    assert [sample.step for sample in log.stretches[0].samples] == list(range(10, 130, 10))


@pytest.mark.parametrize(
    "text",
    [
        printed("loss: {loss}", closing="Result with loss: 9").replace("loss: 2.5", "slow loader! loss: 2.5"),
        printed("Epoch {n} Summary: loss {loss}"),
        "".join(f"{'x' * point}.png, loss {loss}\n" for point, loss in enumerate(LOSSES)) + "at last, loss 9",
    ],
    ids=["odd lines", "summaries only", "other words on every line"],
)
def test_a_log_without_steps_loses_no_point(read, text):
    assert losses(read(text)) == [LOSSES]


def test_two_curves_of_equal_standing_are_refused_until_one_is_named(read):
    text = printed(f"[teacher] step {{n}} loss 9\n[student] {STEP}")
    with pytest.raises(UsageError, match=r"'loss \[student\]', 'loss \[teacher\]'; choose one with --loss"):
        read(text)
    assert losses(read(text, loss="loss [student]")) == [LOSSES]


def test_a_log_of_evaluations_is_refused_until_its_loss_is_named(read):
    text = printed(f"[Test] {STEP}")
    with pytest.raises(UsageError, match=r"no training loss.*'loss \[test\]'"):
        read(text)
    assert losses(read(text, loss="loss [test]")) == [LOSSES]


def test_lines_that_are_set_aside_are_named(read):
    [note] = read(LOGS["summary with a step"]).notes
    assert "another loss: 4, from line 4" in note and "'loss [finished]'" in note


KERAS = {
    2: " 1/9 [>...] - ETA: 3s - loss: 9\b\b\b\r9/9 [====] - ETA: 0s - loss: 8"
    "\r9/9 [====] - 1s 5ms/step - loss: {}",
    3: "\x1b[1m1/9\x1b[0m ━━━ 3s 5ms/step - loss: 9\r9/9 ━━━ 0s 5ms/step - loss: 8"
    "\r9/9 ━━━ 1s 1s/step - loss: {}",
    "unknown length": "1/Unknown - 0s 5ms/step - loss: 9\r9/9 [====] - 1s 5ms/step - loss: {}",
    "quiet": "9/9 - 1s - loss: {} - val_loss: 9 - 1s/epoch",
    "old": " - 1s - loss: {} - val_loss: 9",
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("version", KERAS)
def test_keras_gives_a_point_per_epoch_and_a_stretch_per_run(read, version, saved):
    fit = "".join(f"Epoch {e}/12\n{KERAS[version].format(loss)}\n" for e, loss in enumerate(LOSSES, 1))
    evaluate = "" if version == "old" else "4/4 [====] - 0s 2ms/step - loss: 9\n"
    log = read((fit + evaluate) * 2, SAVED[saved])
    assert losses(log) == [LOSSES, LOSSES] and "a new run" in "".join(log.notes)


def test_many_short_bars_are_a_point_each(read):
    draws = "\rEpoch {0}:  50%|█ | 4/8 [00:01<00:01, 4it/s, loss=9]"
    draws += "\rEpoch {0}: 100%|██| 8/8 [00:02<00:00, 4it/s, loss={1}]\n"
    assert losses(read("".join(draws.format(e, 1 / e) for e in range(1, 61)))) == [
        [1 / e for e in range(1, 61)]
    ]


@pytest.mark.parametrize("line", ["Epoch {e} - batch loss: {loss}", "Epoch {e} step 30/30 loss {loss}"])
def test_an_epoch_that_goes_back_starts_a_new_run_where_there_are_no_steps(read, line):
    assert losses(read(printed(line) * 2)) == [LOSSES, LOSSES]


def test_two_runs_that_share_no_step_are_not_shuffled_together(read):
    rows = [f"{start + 10 * point},{loss}\n" for start in (10, 5) for point, loss in enumerate(LOSSES)]
    assert losses(read("step,loss\n" + "".join(rows))) == [LOSSES, LOSSES]


def test_an_iteration_that_megatron_counts_as_nan_is_one(read):
    text = printed("iteration {n}/ 500 | lm loss: {loss} | number of nan iterations:   0 |")
    [curve] = losses(read(text + "iteration 130/ 500 | number of nan iterations:  10 |\n"))
    assert curve[:-1] == LOSSES and math.isnan(curve[-1])


def as_csv(rows, blank=""):
    lines = [rows[0], *([blank if cell is None else cell for cell in row.values()] for row in rows)]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


EXPORTS = {
    "csv": as_csv,
    "R": lambda rows: as_csv(rows, "NA"),
    "json": json.dumps,
    "json lines": lambda rows: "\n".join(map(json.dumps, rows)),
    "json by column": lambda rows: json.dumps({name: [row[name] for row in rows] for name in rows[0]}),
}


def with_tail(tail, clock="step"):
    blank = {clock: None, "loss": None, "lr": None, "val_loss": None, "test_acc": None}
    rows = [*({"loss": loss, "lr": 0.1} for loss in LOSSES), *tail]
    return [blank | {clock: step} | row for step, row in enumerate(rows)]


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("clock", ["step", "epoch", "time"])
def test_a_tail_of_blank_losses_is_nan(read, export, clock):
    log = read(EXPORTS[export](with_tail([{"lr": 0.1}] * 5, clock)))
    assert str(losses(log)) == str([LOSSES + [math.nan] * 5]) and "blank" in "".join(log.notes)


def test_so_is_one_that_a_restart_follows(read):
    rows = with_tail([{"lr": 0.1}] * 5) + with_tail([])
    assert str(losses(read(as_csv(rows)))) == str([LOSSES + [math.nan] * 5, LOSSES])


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("row", [{"lr": 0.1, "val_loss": 2}, {"lr": 0.1, "test_acc": 0.5}, {}], ids=str)
def test_a_tail_of_other_rows_is_not(read, export, row):
    assert losses(read(EXPORTS[export](with_tail([row] * 9)))) == [LOSSES]


def test_nor_is_the_wait_for_a_loss_that_is_seldom_logged(read):
    rows = [{"step": step, "loss": None if step % 10 else 2.0, "lr": 0.1} for step in range(50)]
    assert losses(read(as_csv(rows))) == [[2.0] * 5]


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize(
    "split", [("data", "Train", "Test"), ("is_train", True, False), ("job", "test", None)]
)
def test_a_split_column_is_known_by_its_labels(read, export, split):
    name, ours, other = split
    labels = [(other, 9)] * (other is not None)
    rows = [
        {"step": step, name: label, "loss": value}
        for step, loss in enumerate(LOSSES)
        for label, value in [*labels, (ours, loss)]
    ]
    assert losses(read(EXPORTS[export](rows))) == [LOSSES]


def test_two_unlabelled_curves_are_not_averaged(read):
    with pytest.raises(UsageError, match=r"far apart, such as 1\.625 and 9 at step 120"):
        read(printed(f"{STEP}\nstep {{n}} loss 9"))


def test_a_leading_number_is_the_step_only_if_it_counts_up(read):
    for numbers, steps in ((range(0, 200, 10), range(0, 200, 10)), ([*range(8)] * 5, range(40))):
        [stretch] = read("".join(f"[{number}] loss: 2\n" for number in numbers)).stretches
        assert [sample.step for sample in stretch.samples] == list(steps)


def test_a_split_in_brackets_is_no_unit(read):
    assert losses(read("step,Loss (train),Loss (val)\n1,2,9\n2,1,9\n")) == [[2, 1]]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("cp1252", "replace"),
        lambda text: text.encode().decode("cp437").encode("utf-16"),
    ],
    ids=["in a code page without it", "through a console's code page"],
)
def test_a_keras_bar_that_windows_has_garbled_is_still_a_bar(read, save):
    bar = "\r{i}/30 " + "━" * 20 + " 1s 9ms/step - loss: {loss}"
    assert losses(read(printed(bar, "\n", "Epoch {e}/4"), save)) == [LOSSES[BATCHES - 1 :: BATCHES]]


def test_a_long_log_with_doubled_line_ends_is_told_from_a_table():
    assert prints_losses(["", "step 5 loss 2.5"] * 200)


def test_a_sentence_with_as_many_words_as_the_lines_below_is_no_header(read):
    text = printed("[{n}] step={n} loss={loss}", opening="loss and step")
    assert losses(read(text)) == [LOSSES]
