"""Generated programs come to no harm under the guard."""

import pytest

from tests.generator.program import Program
from tests.generator.trial import find_harms

pytestmark = pytest.mark.slow

# Each has shown a harm, and most are what it was shrunk to.
REGRESSIONS = [
    "optimizer=handwritten fault=inf_target",
    "optimizer=container fault=huge_rate",
    "optimizer=container clipping=value single_write=cleared_moments fault=huge_rate",
    "single_write=freeze fault=huge_rate",
    "loss=second_term",
    "precision=scaler fault=nan_shard fault_at=before_turn",
    "optimizer=handwritten clipping=norm loss=rising fault=nan_shard",
    "model=tied optimizer=lookahead layout=compiled fault=huge_rate",
    "clipping=value data=stream fault=inf_target",
    "loss=second_term single_write=cleared_moments",
    "data=stream loss=rising fault=huge_rate runs=twice",
    "passes=sharpness_aware fault=inf_target",
    "data=shuffled_in_place single_write=shrink writes_in=body average=module fault=inf_target",
    "model=dropout optimizer=not_torch passes=accumulated epochs=one routine_write=gradual_pruning "
    "schedule=multiplied",
    "model=dropout precision=scaler optimizer=rmsprop data=loader epochs=ragged loss=rising fault=inf_target",
    "loss=rising sign=idle_units",
    "loss=second_term sign=idle_units",
    "bookkeeping=second_model start=killed_at_turn",
    "clipping=value data=split loss=noisy fault=inf_target",
    "model=experts optimizer=momentum zeroing=in_place data=loader epochs=one start=killed",
    "data=reused_buffer epochs=one loss=second_term",
    "loss=second_term single_write=freeze",
    "data=sampled loss=second_term single_write=pruning",
    "data=stream loss=second_term single_write=cleared_moments",
    "model=recurrent optimizer=momentum data=stateful loss=task_change trainings=sweep "
    "fault=wearing_rate_turn_in_race",
    "model=conv fault=wearing_rate",
    "model=dropout precision=scaler teacher=target data=split loss=flat draws=mixup single_write=new_head "
    "writes_in=body bookkeeping=counter saving=log fault=wearing_rate_turn_before_race",
    "frozen=until_turn data=loader epochs=one draws=in_body fault=wearing_rate_turn_in_race",
    "model=spectral_norm precision=autocast teacher=fixed scope=function data=sampled loss=second_term "
    "draws=mixup routine_write=max_norm single_write=freeze writes_in=body schedule=cosine "
    "fault=wearing_rate_turn_before_race",
    "model=conv frozen=mode_from_turn precision=bf16_weights optimizer=container passes=closure epochs=one "
    "loss=task_change mistake=ranking average=wrapper saving=best start=killed_at_turn fault=huge_rate",
    "optimizer=fused passes=two_backwards data=stateful loss=noisy sign=early_rise mistake=softmax_twice "
    "draws=mixup routine_write=decay single_write=new_head writes_in=body average=module "
    "bookkeeping=progress_line trainings=sweep",
    "model=recurrent optimizer=lookahead passes=assigned_gradients scope=function loss=noisy "
    "sign=idle_units single_write=pruning writes_in=body average=dict bookkeeping=progress_line "
    "saving=rotated trainings=new_optimizer fault=huge_rate fault_at=first_step",
    "optimizer=not_torch passes=accumulated clipping=hook data=stateful epochs=ragged routine_write=clamp "
    "single_write=pruning average=swapped_in bookkeeping=progress_line",
    "frozen=until_turn precision=fp64_weights optimizer=fused passes=adversarial_input zeroing=in_place "
    "data=stateful epochs=one loss=second_term sign=sharp_attention mistake=ranking "
    "single_write=cleared_moments schedule=cosine bookkeeping=evaluation start=killed_resumes_newest "
    "trainings=sweep fault=nan_input",
]

SEEDS = [
    *range(16),
    *(pytest.param(seed, marks=pytest.mark.extra) for seed in range(16, 300)),
]


def assert_unharmed(program, runner, folder):
    harms = find_harms(program, runner, folder)
    assert not harms, "\n".join([*map(str, harms), f"The runs are in {folder}"])


@pytest.mark.parametrize("choices", REGRESSIONS)
def test_a_harm_that_was_mended_stays_away(choices, runner, tmp_path):
    assert_unharmed(Program.parse(choices), runner, tmp_path)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_seeded_program_is_unharmed(seed, runner, tmp_path):
    assert_unharmed(Program.from_seed(seed), runner, tmp_path)
