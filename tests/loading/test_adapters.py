"""Adapters as PEFT saves them."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

import guard
from guard_agents.loading.inspection import inspect_checkpoint
from tests.support.checkpoints import saved
from tests.support.training import NAN, assert_same_bits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
TOKENS = torch.arange(12).view(2, 6)
LORA = {"r": 2, "target_modules": ["q_proj", "down_proj"]}
KINDS = {
    "LoRA": ("Lora", LORA),
    "DoRA": ("Lora", LORA | {"use_dora": True}),
    "with biases": ("Lora", LORA | {"bias": "all"}),
    "with a head": ("Lora", LORA | {"modules_to_save": ["lm_head", "norm"]}),
    "on embeddings": ("Lora", {"r": 2, "target_modules": ["embed_tokens", "q_proj"]}),
    "with tokens": ("Lora", LORA | {"trainable_token_indices": [1, 2]}),
    "AdaLoRA": ("AdaLora", {"init_r": 2, "total_step": 10, "target_modules": ["q_proj"]}),
    "IA3": ("IA3", {}),
    "LoHa": ("LoHa", LORA),
    "VeRA": ("Vera", LORA),
    "LayerNorm tuning": ("LNTuning", {}),
    "prompt tuning": ("PromptTuning", {"num_virtual_tokens": 3}),
    "prefix tuning": ("PrefixTuning", {"num_virtual_tokens": 3}),
}


def base(vocabulary=20):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, attention_bias=True, **sizes))


def config(kind="LoRA", **changes):
    import peft

    name, options = KINDS[kind]
    return getattr(peft, f"{name}Config")(task_type="CAUSAL_LM", **options | changes)


def adapted(kind="LoRA", name="default", **changes):
    import peft

    return peft.get_peft_model(base(), config(kind, **changes), name)


def adam(model):
    return torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.05)


def train(model, optimizer=None):
    optimizer = optimizer or adam(model)
    for _ in range(2):
        optimizer.zero_grad()
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    return model


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


def assert_refused(path, model, match):
    before = copy.deepcopy(dict(model.state_dict()))
    with pytest.raises(guard.CheckpointError, match=match):
        guard.load(path, model)
    assert_same_bits(dict(model.state_dict()), before)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_loads_under_any_name(kind, tmp_path):
    (reference := train(adapted(kind))).save_pretrained(tmp_path)
    assert inspect_checkpoint(tmp_path).healthy
    model = adapted(kind, "other")
    assert not logits(model).equal(logits(reference))
    assert guard.load(tmp_path, model).warnings == []
    assert logits(model).equal(logits(reference))


def test_a_trainers_checkpoint_brings_its_optimizer(tmp_path):
    train(reference := adapted(), optimizer := adam(reference)).save_pretrained(
        tmp_path, safe_serialization=False
    )
    saved(tmp_path, optimizer.state_dict(), "optimizer.pt")
    model = adapted()
    assert guard.load(tmp_path, model, resumed := adam(model)).warnings == []
    assert logits(train(model, resumed)).equal(logits(train(reference, optimizer)))


def test_an_adapter_loads_from_any_file_and_into_any_host(tmp_path):
    import peft

    reference = train(adapted())
    reference.save_pretrained(tmp_path / "adapter")
    files = [
        tmp_path / "adapter" / "adapter_model.safetensors",
        guard.export(tmp_path / "adapter", tmp_path / "exported.safetensors"),
        saved(tmp_path, {"model": peft.get_peft_model_state_dict(reference), "epoch": 3}, "nested.pt"),
        saved(tmp_path, {k: v for k, v in reference.state_dict().items() if "lora" in k}, "filtered.pt"),
    ]
    for file in files:
        (injected := base()).add_adapter(config())
        inside = torch.nn.ModuleDict({"model": adapted()})
        for host, model in ((injected, injected), (inside, inside.model)):
            guard.load(file, host)
            assert logits(model).equal(logits(reference))


def test_several_adapters_each_reach_their_own(tmp_path):
    def two():
        (model := adapted()).add_adapter("french", config(r=3))
        return model

    (reference := train(two())).set_adapter("french")
    train(reference).save_pretrained(tmp_path)
    guard.load(tmp_path, model := two())
    assert_same_bits(dict(model.state_dict()), dict(reference.state_dict()))
    guard.load(tmp_path / "french", model := two())
    assert logits(model).equal(logits(base()))
    model.set_adapter("french")
    assert logits(model).equal(logits(reference))
    assert "no adapter for those saved in french" in guard.load(tmp_path, adapted()).warnings[0]
    file = tmp_path / "french" / "adapter_model.safetensors"
    save_file({key: value.fill_(NAN) for key, value in load_file(file).items()}, file)
    assert "french" in inspect_checkpoint(tmp_path).errors[0].tensor


def test_adapters_of_which_none_is_the_default_are_one_checkpoint(tmp_path):
    def two():
        (model := adapted(name="actor")).add_adapter("critic", config())
        return model

    (reference := train(two())).set_adapter("critic")
    train(reference).save_pretrained(tmp_path)
    guard.load(tmp_path, model := two())
    assert_same_bits(dict(model.state_dict()), dict(reference.state_dict()))
    with pytest.raises(guard.CheckpointError, match="but no other"):
        guard.load(tmp_path, adapted(name="other"), part="other")
    model.merge_adapter()
    assert_refused(tmp_path, model, "unmerge_adapter")


def test_an_adapter_that_would_compute_something_else_is_refused(tmp_path):
    (reference := train(adapted())).save_pretrained(tmp_path)
    assert_refused(tmp_path, adapted(lora_alpha=32), "lora_alpha=8, and the model's has lora_alpha=32")
    assert_refused(tmp_path, adapted(use_rslora=True), "use_rslora")
    assert_refused(tmp_path, adapted(r=4), "r=2")
    assert_refused(tmp_path / "adapter_model.safetensors", adapted(r=4), "adapter's size sets its scale")
    assert_refused(saved(tmp_path, reference.state_dict()), adapted(r=4), "adapter's size sets its scale")
    assert_refused(tmp_path, adapted(target_modules=["q_proj"]), "unexpected keys.*down_proj")
    assert_refused(tmp_path, adapted(target_modules=["q_proj", "down_proj", "v_proj"]), "missing.*v_proj")
    assert_refused(tmp_path, base(), "it is a PEFT adapter")


def test_a_whole_state_dict_still_needs_its_base(tmp_path):
    state = adapted().state_dict()
    del state["base_model.model.model.layers.0.mlp.up_proj.weight"]
    assert_refused(saved(tmp_path, state), adapted(), "missing.*up_proj")


def test_a_broken_adapter_folder_is_unhealthy(tmp_path):
    train(adapted()).save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({key: value for key, value in load_file(file).items() if "q_proj.lora_B" not in key}, file)
    assert "q_proj.lora_B.weight is missing" in inspect_checkpoint(tmp_path).errors[0].message
    (tmp_path / "adapter_config.json").write_text('{"r": ')
    assert "adapter_config.json is damaged" in inspect_checkpoint(tmp_path).errors[0].message
    file.unlink()
    assert "adapter_model.safetensors is missing" in inspect_checkpoint(tmp_path).errors[0].message
