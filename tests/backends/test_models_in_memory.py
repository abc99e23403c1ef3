import copy

import pytest
import torch
import transformers as tf

import metalocus as ml
from tests import zoo
from tests.backends.users import BARE, TOKENS, adapted, assert_measures, assert_same_model, entropies, loaded


def state_of(model, tokenizer):
    return (
        [(n, id(m), m.training, list(m._forward_hooks), sorted(vars(m))) for n, m in model.named_modules()],
        [(n, id(w), w.requires_grad, w.dtype, w.tolist()) for n, w in model.named_parameters()],
        list(model.state_dict()),
        model.config.to_dict(),
        model.config._attn_implementation,
        repr(tokenizer),
        dict(tokenizer.init_kwargs),
        tokenizer("a")["input_ids"],
    )


@pytest.mark.parametrize(("family", "with_lora"), [("llama", False), ("phi3", False), ("gpt2", True)])
def test_the_users_object_is_measured_and_left_as_it_was(family, with_lora, folder):
    model, tokenizer = loaded(folder(family))
    model = adapted(model) if with_lora else model
    reference = copy.deepcopy(model).eval()
    model.train().gradient_checkpointing_enable()
    before = state_of(model, tokenizer)
    bridge = ml.load_model(model, tokenizer=tokenizer)
    assert_same_model(bridge, reference, tokenizer)
    ml.show_attention(bridge, "Who?")
    bridge.enable_compatibility_mode(disable_warnings=True)
    assert state_of(model, tokenizer) == before
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)
    greedy = {"do_sample": False, "max_new_tokens": 3}
    assert model.eval().generate(TOKENS, **greedy).equal(reference.generate(TOKENS, **greedy))


def test_weights_are_shared_unless_they_are_cast(folder):
    model, tokenizer = loaded(folder("llama"), dtype=torch.bfloat16)
    same, wider = (ml.load_model(model, tokenizer=tokenizer, dtype=dtype) for dtype in (None, "float32"))
    theirs = {weight.data_ptr() for weight in model.parameters()}
    assert {weight.data_ptr() for weight in same.original_model.parameters() if weight.ndim > 1} <= theirs
    assert_measures(same, entropies(model, tokenizer), 0.1)
    assert model.dtype == torch.bfloat16
    assert_measures(wider, entropies(loaded(folder("llama"), dtype=torch.bfloat16)[0].float(), tokenizer))


def test_a_model_and_a_tokenizer_that_were_never_saved():
    config = tf.AutoConfig.for_model("gemma3_text", **zoo.SIZES | zoo.GEMMA)
    model, tokenizer = tf.AutoModelForCausalLM.from_config(config).eval(), zoo.tokenizer(None)
    assert_same_model(ml.load_model(model, tokenizer=tokenizer), model, tokenizer)
    with pytest.raises(ml.MetalocusError, match="tokenizer="):
        ml.load_model(model)


def test_changes_to_the_tokenizer_count(folder):
    model, tokenizer = loaded(folder("llama"))
    tokenizer.add_tokens(["Peru"])
    tokenizer.chat_template = "Q: {{ messages[-1].content }} A:"
    tokens = ml.to_tokens(ml.load_model(model, tokenizer=tokenizer), "Peru", ml.Prompt(chat=True))
    assert tokens.tolist() == [tokenizer("Q: Peru A:")["input_ids"]]


def test_a_cache_made_by_name_takes_the_same_model_from_memory(folder, tmp_path):
    ml.capture(ml.load_model(folder("gpt2")), ["Who?"], path=tmp_path, max_new_tokens=1)
    model = ml.load_model(loaded(folder("gpt2"))[0])
    assert len(ml.capture(model, ["Who?", "Why?"], path=tmp_path, max_new_tokens=1)) == 2


@pytest.mark.parametrize("name", ["transformer.h.1", "transformer.h.1.mlp", "transformer.h.1.attn", "transformer.ln_f"])
def test_the_users_hooks_count(name, folder):
    def halve(_module, _inputs, output):
        return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2

    model, tokenizer = loaded(folder("gpt2"))
    unhooked = entropies(model, tokenizer)
    model.get_submodule(name).register_forward_hook(halve)
    assert entropies(model, tokenizer) != pytest.approx(unhooked, abs=1e-3)
    with pytest.warns(ml.MetalocusWarning, match="Your hooks"):
        assert_same_model(ml.load_model(model, tokenizer=tokenizer), model, tokenizer)


def test_a_hook_or_a_forward_that_the_bridge_would_skip_is_refused(folder):
    model, tokenizer = loaded(folder("gpt2"))
    block = model.transformer.h[0]
    hook = block.attn.c_attn.register_forward_hook(lambda _m, _i, output: output / 2)
    with hook, pytest.raises(ml.MetalocusError, match="c_attn has a hook"):
        ml.load_model(model, tokenizer=tokenizer)
    block.forward = lambda *args, run=block.forward, **kwargs: run(*args, **kwargs)
    with pytest.raises(ml.MetalocusError, match=r"forward of transformer\.h\.0"):
        ml.load_model(model, tokenizer=tokenizer)


def test_a_compiled_model_is_unwrapped(folder):
    model, tokenizer = loaded(folder("llama"))
    expected = entropies(model, tokenizer)
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    model.forward = torch.compile(model.forward, backend="eager")
    assert_measures(ml.load_model(torch.compile(model, backend="eager"), tokenizer=tokenizer), expected)


@pytest.mark.parametrize("kind", ["follows", "snapshot", "mixed"])
def test_training_on_never_gives_a_mix_of_two_models(kind, folder):
    model, tokenizer = loaded(folder("gpt_neox" if kind == "mixed" else "gpt2"))
    model = adapted(model) if kind == "snapshot" else model
    bridge, before = ml.load_model(model, tokenizer=tokenizer), entropies(model, tokenizer)
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    if kind == "mixed":
        with pytest.raises(ml.MetalocusError, match="trained or edited since"):
            ml.capture(bridge, ["Who?"], prompt=BARE)
    else:
        assert_measures(bridge, before if kind == "snapshot" else entropies(model, tokenizer))


def test_the_wrong_object_gets_the_remedy(folder, model):
    bare, tokenizer = loaded(folder("llama"))
    with pytest.raises(ml.MetalocusError, match=r"load_model\(model, tokenizer=\.\.\.\)"):
        ml.capture(bare, ["Who?"])
    for given, options, message in [
        (bare.model, {}, "no language-model head"),
        (model, {}, "needs no loading"),
        (model.original_model, {}, "already rewritten"),
        (bare, {"revision": "main"}, "for a name or a folder"),
        (bare, {"tokenizer": 3}, "tokenizer must be"),
    ]:
        with pytest.raises(ml.MetalocusError, match=message):
            ml.load_model(given, **{"tokenizer": tokenizer} | options)
