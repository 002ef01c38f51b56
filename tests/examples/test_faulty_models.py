"""The examples with a fault in them run as they are, and end as their docstrings say."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(name, *arguments):
        """The numbers in the last line that it prints."""
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        last_line = capsys.readouterr().out.splitlines()[-1]
        return [float(number) for number in re.findall(r"(?<!\w)(nan|-?\d+\.\d+)", last_line)]

    return run_example


@pytest.mark.slow
@pytest.mark.parametrize("seed", ["0", *(pytest.param(seed, marks=pytest.mark.extra) for seed in "12")])
def test_pruned_digits_go_nan_unguarded_and_reach_their_sparsity_guarded(run, caplog, seed):
    _, sparsity, accuracy = run("pruned_digits.py", "--seed", seed)
    assert sparsity == 80.0
    assert accuracy >= 90.0
    assert "keep a weight in every channel" in caplog.text
    assert str(run("pruned_digits.py", "--seed", seed, "--unguarded")[0]) == "nan"


@pytest.mark.slow
def test_the_half_gan_learns_with_master_weights(run, caplog):
    assert run("half_gan.py") == pytest.approx([2, -1], abs=0.3)
    assert "fp32 master weights" in caplog.text


def test_the_style_loss_halts_and_its_advice_works(run, caplog):
    lines = (EXAMPLES / "style_loss.py").read_text().splitlines()
    faulty = 1 + next(number for number, line in enumerate(lines) if "variance.sqrt() + 1e-8" in line)
    with pytest.raises(SystemExit, match=f"backward pass of `stats`, at style_loss.py:{faulty}"):
        run("style_loss.py")
    assert "Put an epsilon inside the root" in caplog.text
    first, last = run("style_loss.py", "--fixed")
    assert last < first / 10
