import copy
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

import guard
from guard.records import CheckpointState
from tests.support.checkpoints import adam, identical, mlp, outputs, saved, train, tree_of, write_ours

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def named(**children):
    return nn.Sequential(OrderedDict(children))


def refused(path, model, cause, **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(guard.CheckpointError, match=cause):
        guard.load(path, model, **options)
    assert identical(model.state_dict(), before)


def with_inner(wrap):
    def change(model):
        model.fc1 = wrap(model.fc1)
        return model

    return change


WRAPPERS = {
    "plain": lambda model: model,
    "data parallel": nn.DataParallel,
    "compiled in data parallel": lambda model: nn.DataParallel(torch.compile(model, backend="eager")),
    "inner": with_inner(lambda layer: nn.DataParallel(checkpoint_wrapper(layer))),
}


@pytest.mark.parametrize("saving", WRAPPERS)
@pytest.mark.parametrize("loading", WRAPPERS)
def test_wrappers_are_looked_through_in_either_direction(tmp_path, saving, loading):
    model = mlp(1)
    guard.load(saved(tmp_path, WRAPPERS[saving](mlp(0)).state_dict()), WRAPPERS[loading](model))
    assert all(map(torch.equal, model.parameters(), mlp(0).parameters()))


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_real_names_that_look_like_wrappers_are_left_alone(tmp_path, wrap):
    def build(seed):
        torch.manual_seed(seed)
        return named(fc=nn.Linear(4, 4), module=named(fc=nn.Linear(4, 4)), submodule=nn.Linear(4, 4))

    model = build(1)
    guard.load(saved(tmp_path, wrap(build(0)).state_dict()), model)
    assert identical(model.state_dict(), build(0).state_dict())


def test_a_model_loads_into_and_out_of_a_module_around_it(tmp_path):
    outer, inner = named(backbone=mlp(1)), mlp(2)
    guard.load(saved(tmp_path, mlp(0).state_dict()), outer)
    report = guard.load(
        saved(tmp_path, named(backbone=outer.backbone, probe=nn.Linear(4, 1)).state_dict()), inner
    )
    assert torch.equal(outputs(inner), outputs(mlp(0)))
    assert "probe.weight" in report.warnings[0] and "backbone.fc1.weight -> fc1.weight" in str(report)


def test_missing_and_surplus_layers_are_refused(tmp_path):
    deeper = mlp().append(nn.Linear(4, 4))
    refused(saved(tmp_path, mlp().state_dict()), deeper, r"missing from it: 3\.weight")
    refused(saved(tmp_path, deeper.state_dict()), mlp(1), r"unexpected keys .* 3\.weight")


def test_several_sets_of_weights_need_a_choice_unless_one_is_the_usual(tmp_path):
    model, first, second = mlp(9), mlp(0).state_dict(), mlp(1).state_dict()
    report = guard.load(saved(tmp_path, {"ema": second, "model": first}), model)
    assert identical(model.state_dict(), first) and "ema would fit too" in report.warnings[0]
    for content in (
        {"teacher": first, "student": second},
        named(teacher=mlp(0), student=mlp(1)).state_dict(),
    ):
        path, model = saved(tmp_path, content), mlp(9)
        refused(path, model, "ambiguous: student, teacher")
        guard.load(path, model, part="student")
        assert identical(model.state_dict(), second)


def pruned(layer):
    return prune.random_unstructured(layer, "weight", 0.5)


FORMS = {
    "plain": lambda layer: layer,
    "pruned": pruned,
    "old weight norm": nn.utils.weight_norm,
    "weight norm": parametrizations.weight_norm,
    "weight norm by column": lambda layer: parametrizations.weight_norm(layer, dim=1),
    "pruned weight norm": lambda layer: prune.l1_unstructured(nn.utils.weight_norm(layer), "weight_v", 0.1),
    "old spectral norm": lambda layer: nn.utils.spectral_norm(layer, n_power_iterations=20),
    "spectral norm": parametrizations.spectral_norm,
}


@pytest.mark.parametrize("saving", FORMS)
@pytest.mark.parametrize("loading", FORMS)
def test_any_form_of_a_weight_loads_into_any_other(tmp_path, saving, loading):
    reference, model = with_inner(FORMS[saving])(mlp(0)), with_inner(FORMS[loading])(mlp(1))
    reference(torch.ones(1, 4))
    path, expected = saved(tmp_path, reference.state_dict()), outputs(reference)
    if "spectral" in loading and "spectral" not in saving and abs(reference.fc1.weight.svd().S[0] - 1) > 0.1:
        refused(path, model, "would rescale fc1.weight")
        return
    guard.load(path, model)
    torch.testing.assert_close(model.eval().fc1.weight, reference.fc1.weight)  # before any forward pass
    torch.testing.assert_close(outputs(model), expected)


def test_spectral_norm_of_a_transposed_convolution_uses_its_own_dimension(tmp_path):
    reference, model = (
        parametrizations.spectral_norm(nn.ConvTranspose2d(3, 3, 2)),
        nn.ConvTranspose2d(3, 3, 2),
    )
    guard.load(saved(tmp_path, reference.eval().state_dict()), model)
    torch.testing.assert_close(model.weight, reference.weight)


def test_masks_stay_in_force_on_a_plain_model_until_the_next_load(tmp_path):
    reference, model = with_inner(pruned)(mlp(0)), mlp(1)
    report = guard.load(saved(tmp_path, reference.state_dict()), model)
    train(model, adam(model))
    assert torch.equal(model.fc1.weight != 0, reference.fc1.weight_mask.bool())
    assert list(model.state_dict()) == list(mlp().state_dict()) and list(report.masks) == ["fc1.weight"]
    guard.load(saved(tmp_path, model.state_dict()), model)
    train(model, adam(model))
    assert model.fc1.weight.all()


def test_permanent_pruning_and_the_guards_own_become_the_mask_of_a_pruned_model(tmp_path):
    reference = mlp(0)
    mask = pruned(reference.fc1).weight_mask
    prune.remove(reference.fc1, "weight")
    ours = write_ours(tmp_path, tree_of(reference, masks={"model/fc1.weight": mask.bool()}))
    for path in (saved(tmp_path, reference.state_dict()), ours):
        model = with_inner(pruned)(mlp(1))
        guard.load(path, model)
        assert torch.equal(model.fc1.weight_mask, mask) and torch.equal(outputs(model), outputs(reference))


def tied(seed):
    model = mlp(seed, hidden=4)
    model.fc2.weight = model.fc1.weight
    return model


def test_tied_weights(tmp_path):
    save_model(tied(0), tmp_path / "tied.safetensors")
    stored_once = {key: value for key, value in tied(0).state_dict().items() if key != "fc1.weight"}
    for path, model in (
        (tmp_path / "tied.safetensors", mlp(1, hidden=4)),
        (saved(tmp_path, stored_once), tied(1)),
    ):
        guard.load(path, model)
        assert torch.equal(outputs(model), outputs(tied(0)))
    refused(saved(tmp_path, mlp(hidden=4).state_dict()), tied(1), "tied in the model, but differ")


@pytest.mark.parametrize("dropped", [None, "fc1.weight_orig", "fc2.weight"])
def test_a_tied_weight_that_was_pruned_in_one_use_only(tmp_path, dropped):
    reference, model = with_inner(pruned)(tied(0)), tied(1)
    guard.load(saved(tmp_path, {k: v for k, v in reference.state_dict().items() if k != dropped}), model)
    assert torch.equal(outputs(model), outputs(reference)) and model.fc1.weight_orig is model.fc2.weight


def convnet(width, classes=5):
    depthwise = nn.Conv2d(width, width, 1, groups=width)
    head = (
        nn.Flatten(),
        nn.Linear(4 * width, 2 * width),
        nn.LayerNorm(2 * width),
        nn.Linear(2 * width, classes),
    )
    return nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), depthwise, *head)


def test_structured_pruning_shrinks_the_layers_and_training_goes_on(tmp_path):
    reference, model, batch = convnet(4), convnet(6), torch.randn(2, 3, 4, 4)
    optimizer = adam(model)
    earlier_loss = model(batch).sum()
    earlier_loss.backward()
    optimizer.step()
    report = guard.load(saved(tmp_path, reference.state_dict()), model, optimizer)
    assert repr(model) == repr(reference) and "shrank 0.weight from (6, 3, 3, 3)" in str(report)
    assert torch.equal(outputs(model, batch.shape), outputs(reference, batch.shape))
    model(batch).sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].weight, reference[0].weight)


def test_shrinking_inside_a_module_that_counts_heads_is_a_warning(tmp_path):
    model = mlp(1)
    model.num_heads = 2
    assert "num_heads" in guard.load(saved(tmp_path, mlp(0, hidden=3).state_dict()), model).warnings[0]


@pytest.mark.parametrize("other", [convnet(6, classes=3), convnet(4, classes=4), convnet(8)])
def test_other_differences_of_shape_are_refused(tmp_path, other):
    refused(saved(tmp_path, other.state_dict()), convnet(6), "size mismatch")


class Tagger(nn.Module):
    """Its output layer is defined first."""

    def __init__(self, table, words, width):
        super().__init__()
        self.out, self.words = nn.Linear(width, words), table(words, width)


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(("words", "width"), [(30, 8), (30, 6), (44, 8)])
def test_another_vocabulary_is_never_taken_for_pruning(tmp_path, table, words, width):
    file = saved(tmp_path, Tagger(table, words, width).state_dict())
    refused(file, Tagger(table, 40, 8), rf"size mismatch: (words.*was {words} and is 40|out\.weight.*44)")


def test_an_embeddings_width_can_be_pruned(tmp_path):
    guard.load(
        saved(tmp_path, Tagger(nn.Embedding, 40, 6).state_dict()), model := Tagger(nn.Embedding, 40, 8)
    )
    assert (model.words.embedding_dim, model.out.in_features) == (6, 6)


def test_one_hot_inputs_and_outputs_that_grew_are_refused(tmp_path):
    def layers(words):
        return {"encode": nn.Linear(words, 4), "decode": nn.Linear(4, words)}

    file = saved(tmp_path, named(**layers(9)).state_dict())
    refused(file, named(**layers(12)), "another architecture")
    refused(file, nn.ModuleDict(layers(12)), "vocabulary or classes have grown")


def test_pruned_layers_that_are_defined_backwards_load_with_a_doubt(tmp_path):
    def model(width):
        return nn.ModuleDict({"head": nn.Linear(width, 3), "body": nn.Linear(5, width)})

    report = guard.load(saved(tmp_path, model(9).state_dict()), pruned := model(12))
    assert pruned.body.out_features == 9 and "classes have grown" in report.warnings[0]


def test_masks_and_observers_load_but_infinite_weights_do_not(tmp_path):
    def build():
        model = mlp().append(torch.ao.quantization.PerChannelMinMaxObserver())
        model.append(torch.ao.quantization.MinMaxObserver())
        model.register_buffer("bias", torch.full((3, 3), float("-inf")).triu(1))
        return model

    reference, model = build(), build()
    reference[3](torch.ones(3, 4))
    guard.load(saved(tmp_path, reference.state_dict()), model)
    assert identical(model.state_dict(), reference.state_dict())
    reference.fc1.weight.data[0, 0] = float("-inf")
    refused(saved(tmp_path, reference.state_dict()), model, "fc1.weight: is not finite")


def test_a_cast_is_reported_and_one_that_overflows_is_refused(tmp_path):
    state = mlp().state_dict()
    assert "cast from float32 to float16" in str(guard.load(saved(tmp_path, state), mlp(1).half()))
    state["fc2.bias"][0] = 1e6
    refused(saved(tmp_path, state), mlp(1).half(), "fc2.bias would overflow")


def test_a_failure_in_the_models_own_loading_code_undoes_everything(tmp_path):
    def fail(*_):
        raise ValueError("no thanks")

    model = mlp(1)
    model.fc2.register_load_state_dict_pre_hook(fail)
    refused(saved(tmp_path, mlp(0, hidden=3).state_dict()), model, "no thanks")
    assert repr(model) == repr(mlp(1))


@pytest.mark.filterwarnings("ignore")  # torch is deprecating its quantization
def test_lazy_and_quantized_models_load(tmp_path):
    lazy = named(fc1=nn.LazyLinear(6), act=nn.Tanh(), fc2=nn.LazyLinear(4))
    guard.load(saved(tmp_path, mlp(0).state_dict()), lazy)
    assert torch.equal(outputs(lazy), outputs(mlp(0)))
    reference, model = (torch.ao.quantization.quantize_dynamic(mlp(seed)) for seed in (0, 1))
    guard.load(saved(tmp_path, reference.state_dict()), model)
    assert torch.equal(outputs(model), outputs(reference))


def test_a_run_folder_gives_its_newest_healthy_checkpoint(tmp_path):
    states = CheckpointState.HEALTHY, CheckpointState.HEALTHY, CheckpointState.REJECTED, None
    folders = [write_ours(tmp_path / "checkpoints", tree_of(mlp(n)), s, step=n) for n, s in enumerate(states)]
    model = mlp(9)
    report = guard.load(tmp_path, model)
    assert report.path == str(folders[1]) and "not yet known" in report.warnings[0]
    (folders[1] / "rank-0.json").write_text("{}")
    assert f"passed over {folders[1].name}" in guard.load(tmp_path / "checkpoints", model).warnings[0]
    assert torch.equal(outputs(model), outputs(mlp(0)))
