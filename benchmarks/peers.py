"""The same work, as a skilled user of each other library would write it."""

import numpy as np
import torch


def entropy(logits):
    return torch.distributions.Categorical(logits=logits.float()).entropy().tolist()


def patch_lens(model, _tokenizer, pairs, layers, alphas):
    """One cached run of the donor, stopped early, then the alphas as a batch for each layer."""
    names = [f"blocks.{layer}.hook_resid_post" for layer in layers]
    stop = layers[-1] + 1 if layers[-1] + 1 < model.cfg.n_layers else None
    curves = []
    for known, unknown in pairs:
        _, donor = model.run_with_cache(known, names_filter=names, stop_at_layer=stop)
        batch, alpha = unknown.expand(len(alphas), -1), torch.tensor(alphas, device=unknown.device)[:, None]
        for name in names:

            def patch(resid, hook, state=donor[name][0, -1], alpha=alpha):
                resid[:, -1] = (1 - alpha) * resid[:, -1] + alpha * state
                return resid

            curves.append(entropy(model.run_with_hooks(batch, fwd_hooks=[(name, patch)], logits_to_keep=1)[:, -1]))
    return np.reshape(curves, (len(pairs), len(layers), len(alphas)))


def patch_nnsight(plain, _tokenizer, pairs, layers, alphas):
    from nnsight import NNsight

    model, curves = NNsight(plain), []
    for known, unknown in pairs:
        states = {}
        with model.trace(known, logits_to_keep=1) as tracer:
            for layer in layers:
                states[layer] = model.model.layers[layer].output[0, -1].clone()
            tracer.stop()
        batch, alpha = unknown.expand(len(alphas), -1), torch.tensor(alphas, device=unknown.device)[:, None]
        for layer in layers:
            with model.trace(batch, logits_to_keep=1, use_cache=False):
                resid = model.model.layers[layer].output
                resid[:, -1] = (1 - alpha) * resid[:, -1] + alpha * states[layer]
                logits = model.lm_head.output[:, -1].save()
            curves.append(entropy(logits))
    return np.reshape(curves, (len(pairs), len(layers), len(alphas)))


def generate_batched(plain, tokenizer, prompts, new_tokens):
    """`prompts` come sorted by length. No activation is kept."""
    answers = []
    for start in range(0, len(prompts), 32):
        batch = tokenizer.pad({"input_ids": [p[0].tolist() for p in prompts[start : start + 32]]}, return_tensors="pt")
        out = plain.generate(
            **batch.to(plain.device), max_new_tokens=new_tokens, do_sample=False, repetition_penalty=1.0
        )
        answers += tokenizer.batch_decode(out[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    return [answer.strip() for answer in answers]


def generate_lens(model, tokenizer, prompts, new_tokens):
    names = [
        f"blocks.{b}.{site}" for b in range(model.cfg.n_layers) for site in ("hook_resid_post", "attn.hook_pattern")
    ]
    answers = []
    for tokens in prompts:
        model.run_with_cache(tokens, names_filter=names, logits_to_keep=1)
        out = model.generate(tokens, max_new_tokens=new_tokens, do_sample=False, verbose=False)
        answers.append(tokenizer.decode(out[0, tokens.shape[1] :], skip_special_tokens=True).strip())
    return answers
