import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import metalocus as ml
from metalocus.backends.load import _device, _dtype
from tests import zoo
from tests.backends.users import assert_same_logits, assert_same_model, loaded


def edited(source, target, *, weights=None, **settings):
    shutil.copytree(source, target, dirs_exist_ok=True)
    if weights:
        save_file(weights(load_file(source / "model.safetensors")), target / "model.safetensors")
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
    return target


def without(word):
    return lambda weights: {key: value for key, value in weights.items() if word not in key}


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"weights": without("1.mlp.up_proj")}, r"random: model\.layers\.1\.mlp\.up_proj\.weight\."),
        ("llama", {"weights": without("lm_head")}, "random: lm_head"),
        ("gpt2", {"weights": without("wte")}, "random: .*(wte|lm_head)"),
        ("gpt2", {"weights": lambda w: {f"_orig_mod.{k}": v for k, v in w.items()}}, r"_orig_mod\..*torch\.compile"),
        ("llama", {"num_hidden_layers": 4}, r"random: model\.layers\.3"),
        ("llama", {"intermediate_size": 40}, r"down_proj\.weight is \[32, 48\], not \[32, 40\]"),
        ("llama", {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}, "needs custom code"),
        ("llama", {"model_type": "mine"}, "Could not read.*`mine`"),
    ],
)
def test_a_checkpoint_that_is_not_whole_is_refused(family, change, message, folder, tmp_path):
    with pytest.raises(ml.MetalocusError, match=message):
        ml.load_model(edited(folder(family), tmp_path, **change))


def test_weights_that_are_left_out_get_a_warning(folder, tmp_path):
    with pytest.warns(ml.MetalocusWarning, match=r"left out: model\.layers\.2"):
        ml.load_model(edited(folder("llama"), tmp_path, num_hidden_layers=2))


def test_a_folder_without_a_tokenizer_needs_one(folder, tmp_path):
    model, tokenizer = loaded(folder("gpt2"))
    model.save_pretrained(tmp_path)
    with pytest.raises(ml.MetalocusError, match="tokenizer"):
        ml.load_model(tmp_path)
    assert_same_model(ml.load_model(tmp_path, tokenizer=folder("gpt2")), model, tokenizer)


def test_gemma_3_takes_no_soft_cap_in_attention(folder, tmp_path):
    path = edited(folder("gemma3"), tmp_path, attn_logit_softcapping=0.5)
    model, tokenizer = loaded(path)
    for bridge in (ml.load_model(path), ml.load_model(model, tokenizer=tokenizer)):
        assert_same_logits(bridge, model)


def test_a_multimodal_model_installs_nothing(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(subprocess, "check_call", commands.append)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = tf.Gemma3Config(
        text_config=zoo.SIZES | zoo.GEMMA | {"final_logit_softcapping": 0.5},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model, tokenizer = tf.Gemma3ForConditionalGeneration(config).eval(), zoo.tokenizer(None)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    for bridge in (ml.load_model(tmp_path), ml.load_model(model, tokenizer=tokenizer)):
        assert_same_model(bridge, model, tokenizer)
    assert commands == []


def test_mps_is_used_only_on_request(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (_device(None).type, _device("mps").type) == ("cpu", "mps")


@pytest.mark.parametrize(("generation", "expected"), [(7, torch.float32), (8, torch.bfloat16)])
def test_bfloat16_is_chosen_only_where_cuda_has_it_natively(generation, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=generation))
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)  # a T4 emulates it
    assert _dtype(None, torch.device("cuda")) == expected
