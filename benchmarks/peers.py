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


def patch_heads_by_hand(model, clean, corrupted, columns, by_position):
    """The fastest use of TransformerLens that we could write: a block's heads as one batch, started at that block,
    with two columns unembedded, and no work for tokens before the first that differs."""
    n_layers, n_heads, (n_pairs, length) = model.cfg.n_layers, model.cfg.n_heads, clean.shape
    _, sources = model.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"), logits_to_keep=1)
    logits, targets = model.run_with_cache(corrupted, names_filter=lambda n: "resid_pre" in n, logits_to_keep=1)
    readers = model.W_U.T[columns[:, 0]] - model.W_U.T[columns[:, 1]]
    first = int((clean != corrupted).any(0).nonzero()[0])
    places = range(first, length) if by_position else [slice(None)]
    unpatched = logits[:, -1].gather(1, columns).diff().neg().mean().item()
    values = torch.full((n_layers, n_heads, length if by_position else 1), unpatched)
    for layer in range(n_layers):
        name, start = f"blocks.{layer}.attn.hook_z", targets[f"blocks.{layer}.hook_resid_pre"].repeat(n_heads, 1, 1)
        for place in places:

            def patch(z, hook, source=sources[name], place=place):
                for head, rows in enumerate(z.split(n_pairs)):
                    rows[:, place, head] = source[:, place, head]
                return z

            with model.hooks([(name, patch)]):
                resid = start
                for block in model.blocks[layer:]:
                    resid = block(resid)[0]
            differences = (model.ln_final(resid[:, -1]).view(n_heads, n_pairs, -1) * readers).sum(-1)
            values[layer, :, place if by_position else 0] = differences.mean(1)
    return values


def generate_by_hand(plain, tokenizer, prompts, new_tokens):
    """A greedy loop over transformers' cache that drops finished rows, without `generate`'s bookkeeping."""
    batch = tokenizer.pad({"input_ids": [p[0].tolist() for p in prompts]}, return_tensors="pt").to(plain.device)
    tokens, mask, past, answers = batch.input_ids, batch.attention_mask, None, [[] for _ in prompts]
    positions, rows = (mask.cumsum(1) - 1).clamp(min=0), torch.arange(len(prompts))
    for _ in range(new_tokens):
        out = plain(tokens, attention_mask=mask, position_ids=positions, past_key_values=past, logits_to_keep=1)
        chosen, past = out.logits[:, -1].argmax(-1), out.past_key_values
        going = (chosen != tokenizer.eos_token_id).cpu()
        for row, token in zip(rows[going].tolist(), chosen[going].tolist(), strict=True):
            answers[row].append(token)
        if not going.any():
            break
        if not going.all():
            past.batch_select_indices(going.nonzero()[:, 0])
        rows, tokens, positions = rows[going], chosen[going, None], positions[going, -1:] + 1
        mask = torch.nn.functional.pad(mask[going], (0, 1), value=1)
    return [answer.strip() for answer in tokenizer.batch_decode(answers, skip_special_tokens=True)]
