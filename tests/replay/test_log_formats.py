"""Every format and spelling of the same three steps gives the same samples."""

import gzip
import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from guard.errors import UsageError
from guard.replay import Selection, read_log

POINTS = [(1000, 2.5), (2000, 1.25), (3000, 0.5)]
ROWS = [{"step": step, "loss": loss} for step, loss in POINTS]
PLAIN = "step,loss\n1000,2.5\n2000,1.25\n3000,0.5\n"
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def each(template):
    return "".join(template.format(step=step, loss=loss) + "\n" for step, loss in POINTS)


LOGS = {
    "plain": PLAIN,
    "tsv": PLAIN.replace(",", "\t"),
    "bom and crlf": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "utf-16": PLAIN.encode("utf-16"),
    "gzip": gzip.compress(PLAIN.encode(), mtime=0),
    "german": "sep=;\nStep;Loss\n1.000;2,5\n2.000;1,25\n3.000;0,5\n",
    "quoted commas": 'step,loss\n"1,000","2,5"\n"2,000","1,25"\n"3,000","0,5"\n',
    "title and total": f"Training loss, run 7\nExported,2024\n\n{PLAIN},\nTotal,4.25\n",
    "comments": f"# lr=3e-4, seed=1\n{PLAIN}# done\n",
    "repeated header": PLAIN.replace("3000", "step,loss\n3000"),
    "newest first": "step,loss\n3000,0.5\n2000,1.25\n1000,2.5\n",
    "no header": PLAIN.partition("\n")[2],
    "cut short": "step,loss,lr\n" + each("{step},{loss},0.1") + "4000,0.",
    "aligned": "  iter   train_loss\n" + each("  {step}   {loss}"),
    "markdown": "| Step | Training Loss | Validation Loss |\n|---|---|---|\n"
    + each("| {step} | {loss} | 9 |"),
    "tensors": "step,loss\n" + each("{step},\"tensor({loss}, device='cuda:0')\""),
    "split column": "step,split,loss\n" + each("{step},train,{loss}\n{step},val,9"),
    "ranks": "step,rank,loss\n" + each("{step},0,{loss}\n{step},1,{loss}"),
    "wandb chart": '"Step","val-sun-3 - train/loss","val-sun-3 - train/loss__MIN"\n'
    + each('"{step}","{loss}","0"'),
    "wandb history": ",_step,train/global_step,train/loss,eval/loss,train/train_loss\n"
    + each("0,7,{step},{loss},,")
    + "1,8,3000,NaN,9,\n2,9,3000,,,1.4\n",
    "tensorboard csv": "Wall time,Step,Value\n" + each("1.7e9,{step},{loss}"),
    "tensorboard json": json.dumps([[1.7e9, step, loss] for step, loss in POINTS]),
    "lightning": "epoch,step,train_loss_epoch,train_loss_step,val_loss\n"
    + each("0,{step},,{loss},\n0,{step},,,9\n0,{step},8,,"),
    "mlflow csv": "run_id,key,value,step,timestamp\n"
    + each("ab,loss,{loss},{step},1\nab,val_loss,9,{step},1"),
    "mlflow file": each("1700000000000 {loss} {step}"),
    "mlflow api": json.dumps({"metrics": [{"key": "loss", "value": v, "step": s} for s, v in POINTS]}),
    "trainer state": json.dumps(
        {"log_history": [*ROWS, {"step": 3000, "eval_loss": 9}, {"step": 3000, "train_loss": 1.4}]}, indent=2
    ),
    "json lines": LINES,
    "json lines, killed": "starting\n" + LINES + '{"step": 4000, "lo',
    "json lines, nested": each('{{"iter": {step}, "train": {{"loss": {loss}}}, "val": {{"loss": nan}}}}'),
    "json dumps in a row": "".join(json.dumps(row, indent=1) for row in ROWS),
    "json by column": json.dumps({"steps": [1000, 2000, 3000], "loss": [2.5, 1.25, 0.5], "val_loss": [9]}),
    "json by step": json.dumps({"loss": dict(POINTS)}),
    "json by split": json.dumps({"train": ROWS, "val": [{"step": 3000, "loss": 9}]}),
    "pandas columns": json.dumps({"step": {0: 1000, 1: 2000, 2: 3000}, "loss": {0: 2.5, 1: 1.25, 2: 0.5}}),
    "pandas split": json.dumps({"columns": ["step", "loss"], "index": [0, 1, 2], "data": POINTS}),
    "megatron values": json.dumps({"lm loss": {"step_interval": 5, "values": {**dict(POINTS), 4000: "nan"}}}),
    "bars": each("step {step}/9000 | loss {loss} (+0.1z)| norm 1.5 | lr 3e-04 | 350.2 ms"),
    "megatron console": each(" [2024-05-01 10:00:00] iteration     {step}/  9000 | lm loss: {loss}E+00 |"),
    "logging": each("2024-05-01 10:00:00,123 INFO step={step} loss={loss} val_loss=9"),
    "llm.c": each("s:{step} tel:9\ns:{step} trl:{loss} lr:0.1 norm:1.5"),
    "source first": "best = 1\nsteps = 9000\nloss = 0.0\n"
    + each("step:{step}/9000 train_loss:{loss} time:5ms"),
    "printed dicts": each("{{'loss': {loss}, 'grad_norm': 1.5, 'step': {step}}}"),
    "progress": each(
        "Train: [0/90][{step}/9000]\teta 0:01:00 lr 0.001\tloss {loss} (9.0)\nTest: [0/9]\tloss 9"
    ),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **selection):
        path = tmp_path / "log"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(path, Selection(**selection))

    return read


def samples(log):
    return [sample for stretch in log.stretches for sample in stretch.samples]


def points(log):
    return [(sample.step, sample.loss) for sample in samples(log)]


@pytest.mark.parametrize("name", LOGS)
def test_the_same_points_are_read(read, name):
    assert points(read(LOGS[name])) == POINTS


@pytest.mark.parametrize("spelling", ["nan", "NaN", "-nan", ".NaN", "-nan(ind)", "1.#QNAN", "tensor(nan)"])
def test_nan(read, spelling):
    assert math.isnan(points(read(f"{PLAIN}4000,{spelling}\n"))[-1][1])


@pytest.mark.parametrize("spelling", ["inf", "+Inf", "Infinity", "∞", ".inf", "1.#INF", "1e999"])
def test_infinity(read, spelling):
    assert points(read(f"{PLAIN}4000,{spelling}\n"))[-1] == (4000, math.inf)


@pytest.mark.parametrize("spelling", ["", " ", "null", "None", "N/A", "#N/A", "-"])
def test_a_blank_is_not_a_nan(read, spelling):
    assert points(read(f"{PLAIN}4000,{spelling}\n")) == POINTS


def test_values_on_rows_of_their_own_are_joined_by_step(read):
    log = read("lr-AdamW,step,train_loss,grad_2.0_norm_total\n0.1,5,,\n,5,2.5,\n,5,,inf\n0.2,6,,3\n,6,2.0,\n")
    assert [(s.lr, s.grad_norm, s.overflowed) for s in samples(log)] == [(0.1, None, True), (0.2, 3, False)]


def test_a_log_without_steps_is_numbered(read):
    assert points(read("loss\n2.5\n1.25\n")) == [(0, 2.5), (1, 1.25)]
    assert points(read("epoch,loss,val_loss\n1,2.5,9\n2,1.25,9\n")) == [(1, 2.5), (2, 1.25)]


def test_flags_name_the_columns(read):
    assert points(read(PLAIN.replace("step,loss", "t,Objective"), step="t", loss="objective")) == POINTS


def test_a_run_is_chosen_by_name(read):
    assert points(read("run,step,loss\n" + each("a,{step},9\nb,{step},{loss}"), run="b")) == POINTS
    log = read("Step,a - loss,b - loss,a - lr,b - lr\n" + each("{step},9,{loss},1,2"), run="b")
    assert (points(log), samples(log)[0].lr) == (POINTS, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("step,g_loss,d_loss\n1,2,3\n2,2,3\n", "'d_loss', 'g_loss'; choose one with --loss"),
        ("step,loss,loss\n1,2,3\n2,2,3\n", "several columns"),
        ("Step,a - loss,b - loss\n1,2,3\n", "several runs: 'a - loss', 'b - loss'"),
        ("run,step,loss\na,1,2\nb,1,3\n", "several runs: 'a', 'b'"),
        ("step,val_loss,accuracy\n1,2,3\n", "no training loss among 'step', 'val_loss', 'accuracy'"),
        (PLAIN + "4000,oops\n", "line 5, 'loss': 'oops' is not a number"),
        (PLAIN + "4000,0,4\n", "line 5 has 3 cells"),
        ('step,loss,note\n1,2,"a\n2,3,b\n3,4,c\n', "line 2: a quotation mark is never closed"),
        ("step;loss\n1;1,234\n2;1.234\n", "two readings"),
        ('{"log_history": [\n{"loss": 2},\n', "not valid JSON"),
        ("step,loss\n", "no values"),
        ("\n", "empty"),
        (b"PK\x03\x04rest", "spreadsheet"),
        (bytes(range(256)) * 4, "neither text nor"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:20], "ended before"),
    ],
)
def test_a_refusal_names_its_cause(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "log").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(UsageError, match="1 GiB"):
        read_log(tmp_path / "log")


def test_a_folder_of_checkpoints_gives_the_newest_history(tmp_path):
    for step, rows in ((900, ROWS[:1]), (3000, ROWS)):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps({"log_history": rows}))
    assert points(read_log(tmp_path)) == POINTS


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    losses=st.lists(st.floats(allow_nan=False), min_size=1, max_size=8),
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,"]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
)
def test_any_losses_survive_any_dialect(read, losses, dialect, end):
    separator, mark = dialect
    rows = [f"{step}{separator}{repr(loss).replace('.', mark)}" for step, loss in enumerate(losses)]
    assert points(read(end.join([f"step{separator}loss", *rows]))) == list(enumerate(losses))


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), log=st.sampled_from([log for log in LOGS.values() if isinstance(log, str)]))
def test_a_damaged_log_is_read_or_refused(read, data, log):
    start = data.draw(st.integers(0, len(log)))
    patch = data.draw(st.text('"[]{},;:.-e0 \n', max_size=3))
    try:
        assert read(log[:start] + patch + log[start + data.draw(st.integers(0, 12)) :]).points > 0
    except UsageError as error:
        assert str(error).startswith("cannot replay")
