import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformer_lens.model_bridge import TransformerBridge

import metalocus as ml
from tests.backends.users import (
    adapted,
    assert_measures,
    assert_same_logits,
    assert_same_model,
    entropies,
    loaded,
    lora,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FUSED = {
    "gpt2": ["c_attn"],
    "phi3": ["qkv_proj", "gate_up_proj"],
    "gpt_neox": ["query_key_value"],
    "bloom": ["query_key_value"],
}


def boot(path, model):
    return TransformerBridge.boot_transformers(str(path), hf_model=model, device="cpu")


@pytest.mark.parametrize("family", FUSED)
def test_a_lora_on_a_fused_projection_counts(family, folder, tmp_path):
    base, tokenizer = loaded(folder(family), attn_implementation="eager")
    without = entropies(base, tokenizer)
    model = adapted(base, lora(target_modules=FUSED[family]))
    expected = entropies(model, tokenizer)
    assert expected != pytest.approx(without, abs=1e-3)
    model.save_pretrained(tmp_path)
    assert_same_model(ml.load_model(model, tokenizer=tokenizer), model, tokenizer)
    assert_same_logits(ml.load_model(tmp_path), model)
    own_bridge = boot(folder(family), model.base_model.model)
    assert_measures(own_bridge, expected)
    with model.disable_adapter():
        assert_measures(own_bridge, without)


def test_a_lora_that_is_injected_after_booting_counts(folder):
    base, tokenizer = loaded(folder("gpt_neox"))
    model, bridge = adapted(base, lora(target_modules=["query_key_value"])), ml.load_model(folder("gpt_neox"))
    peft.inject_adapter_in_model(lora(target_modules=r".*qkv\._original_component"), bridge.original_model)
    with torch.no_grad():
        ours, theirs = ([w for n, w in m.named_parameters() if "lora_" in n] for m in (bridge.original_model, model))
        for weight, value in zip(ours, theirs, strict=True):
            weight.copy_(value)
    assert_measures(bridge, entropies(model, tokenizer))


def test_an_adapter_that_is_merged_behind_a_bridges_back_is_refused(folder):
    model = adapted(loaded(folder("gpt_neox"))[0])
    bridge = boot(folder("gpt_neox"), model.base_model.model)
    model.merge_adapter()
    with pytest.raises(ml.MetalocusError, match=r"blocks\.0\.attn.*load_model"):
        ml.capture(bridge, ["Who?"])


def test_a_bridge_around_the_peft_wrapper_itself_is_refused(folder):
    with pytest.raises(ml.MetalocusError, match=r"PEFT's wrapper.*load_model"):
        ml.capture(boot(folder("gpt2"), adapted(loaded(folder("gpt2"))[0])), ["Who?"])


def test_a_lora_on_experts_counts(folder):
    base, tokenizer = loaded(folder("mixtral"))
    model = adapted(base, lora(lora_dropout=0))
    assert_same_model(ml.load_model(model, tokenizer=tokenizer), model, tokenizer)


@pytest.mark.parametrize(
    "config",
    [
        lora(use_dora=True),
        lora(use_rslora=True, bias="all"),
        lora(modules_to_save=["lm_head", "ln_f"]),
        lora(target_modules=["wte", "c_attn"]),
        lora(target_modules=["lm_head"]),
        lora(trainable_token_indices=[21, 22]),
        peft.IA3Config(),
    ],
    ids=["dora", "biases", "modules_to_save", "tied embedding", "tied head", "tokens", "ia3"],
)
def test_kinds_of_adapter(config, folder, tmp_path):
    base, tokenizer = loaded(folder("gpt2"))
    model = adapted(base, config)
    model.save_pretrained(tmp_path)
    bridges = ml.load_model(model, tokenizer=tokenizer), ml.load_model(tmp_path)
    for bridge in bridges:
        assert_same_logits(bridge, model)
        assert not any("base_layer" in name for name, _ in bridge.original_model.named_modules())


@pytest.mark.parametrize("state", ["second", "both", "both dora", "disabled", "merged"])
def test_the_adapters_that_are_on_are_the_ones_that_count(state, folder):
    base, tokenizer = loaded(folder("phi3"))
    model = adapted(base, lora(use_dora="dora" in state, modules_to_save=None if "both" in state else ["lm_head"]))
    model.add_adapter("second", lora(r=2, use_dora="dora" in state))
    model.base_model.set_adapter(["default", "second"] if "both" in state else "second")
    trained(model)
    if state == "disabled":
        model.set_adapter("default")
        model.base_model.disable_adapter_layers()
    if state == "merged":
        model.merge_adapter()
    bridge, expected = ml.load_model(model, tokenizer=tokenizer), entropies(model, tokenizer)
    assert_same_logits(bridge, model)
    model.unmerge_adapter() if state == "merged" else model.merge_adapter(["default"])
    assert_measures(bridge, expected)


def test_an_adapter_too_small_for_bfloat16_is_not_rounded_away(folder):
    base, tokenizer = loaded(folder("gpt2"), dtype=torch.bfloat16)
    model = adapted(base, lora(target_modules=["c_attn"]))
    layer = model.base_model.model.transformer.h[0].attn.c_attn
    layer.lora_B.default.weight.data *= 1e-3
    attention = ml.load_model(model, tokenizer=tokenizer).blocks[0].attn
    x = torch.randn(1, 64, 32).bfloat16()
    ours, theirs = attention.q(x).flatten(2), layer(x)[..., :32]
    assert ours.equal(theirs)
    assert not theirs.equal(layer.base_layer(x)[..., :32])


def test_weights_that_cannot_be_merged_keep_their_adapter(folder):
    class Packed(torch.nn.Parameter):
        """A quantiser's own kind of parameter."""

    base, tokenizer = loaded(folder("llama"))
    for block in base.model.layers:
        block.self_attn.v_proj.weight = Packed(block.self_attn.v_proj.weight.data)
    model = adapted(base)
    assert_same_model(ml.load_model(model, tokenizer=tokenizer), model, tokenizer)
    with pytest.raises(ml.MetalocusError, match="quantised"):
        ml.load_model(model, tokenizer=tokenizer, dtype="bfloat16")


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens_are_refused(kind, folder, tmp_path):
    base, tokenizer = loaded(folder("llama"))
    model = adapted(base, kind(task_type="CAUSAL_LM", num_virtual_tokens=2))
    model.save_pretrained(tmp_path)
    for given in (model, tmp_path):
        with pytest.raises(ml.MetalocusError, match="virtual tokens"):
            ml.load_model(given, tokenizer=tokenizer)


def test_an_adapters_folder_brings_its_added_tokens(folder, tmp_path):
    base, tokenizer = loaded(folder("llama"))
    tokenizer.add_tokens([f"<{n}>" for n in range(390 - len(tokenizer))] + ["Peru"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = adapted(base)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    assert_same_model(ml.load_model(tmp_path), model, tokenizer)


def test_an_adapter_beside_its_whole_model_counts(folder, tmp_path):
    base, tokenizer = loaded(folder("gpt2"))
    for part in (base, tokenizer):
        part.save_pretrained(tmp_path)
    model = adapted(base)
    model.save_pretrained(tmp_path)
    assert_same_logits(ml.load_model(tmp_path), model)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            lambda w: {f"_orig_mod.{key}": value for key, value in w.items()},
            r"match nothing: _orig_mod.*torch\.compile",
        ),
        (lambda w: {key: value for key, value in w.items() if ".1.attn.c_attn" not in key}, r"lacks .*1\.attn\.c_attn"),
        (lambda w: {key: value[:1].clone() for key, value in w.items()}, r"size mismatch for .*lora_A"),
        (None, "adapter for .*gone.*base_model_name_or_path"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(fault, message, folder, tmp_path):
    adapted(loaded(folder("gpt2"))[0]).save_pretrained(tmp_path)
    weights, settings = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    if fault:
        save_file(fault(load_file(weights)), weights)
    else:
        moved = {"base_model_name_or_path": str(tmp_path / "gone")}
        settings.write_text(json.dumps(json.loads(settings.read_text()) | moved))
    with pytest.raises(ml.MetalocusError, match=message):
        ml.load_model(tmp_path)
