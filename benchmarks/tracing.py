"""`trace` beside TransformerLens, and the engine on long inputs. Checks that the outputs agree, and prints ratios.

    python -m benchmarks.tracing

A peer that would take minutes is timed on an even sample of its cells and scaled, unless --full is given.
"""

import argparse
import itertools

import numpy as np
import pandas as pd
import torch
from transformer_lens import patching
from transformers import AutoModelForCausalLM, AutoTokenizer

import metalocus as ml
from benchmarks import peers
from benchmarks.measure import matmul_rate, measured, require
from tests import ioi

GPT2, SMALL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
N_PAIRS, PROMPT_LENGTHS, ANSWER_LENGTHS = 8, (2000, 6000), (16, 64, 256)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["heads", "scale", "long"])
    parser.add_argument("--full", action="store_true")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for part in (heads, scale, long):
        if args.only in (None, part.__name__):
            part(args.full)


def gpt2(n_pairs):
    model = ml.load_model(GPT2)
    pairs, answers = ioi.pairs(model, n_pairs)

    def trace(n, positions):
        traced = ml.trace(model, pairs[:n], "head", positions=positions, metric="logit_diff", answers=answers[:n])
        return traced.cells["value"].to_numpy()

    trace(1, "last")  # imports and the self-check
    return model, pairs, answers, trace


def heads(full):
    model, pairs, answers, trace = gpt2(N_PAIRS)
    clean, corrupted = (torch.stack(side) for side in zip(*pairs, strict=True))
    columns = torch.tensor([[model.to_single_token(name) for name in both] for both in answers], device=clean.device)
    _, cache = model.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"))

    def logit_diff(logits):
        return logits[:, -1].gather(1, columns).diff().neg().mean()

    for positions, places, step in (("all", [None], 1), ("each", range(clean.shape[1]), 1 if full else 17)):
        cells = list(itertools.product(range(model.cfg.n_layers), range(model.cfg.n_heads), places))
        ours = measured(trace, N_PAIRS, positions)
        needed = necessary_flops(model, pairs, positions) / matmul_rate(model)
        print(f"heads at {positions} positions: {needed / ours.seconds:.0%} of the time in necessary matrix products")
        index = pd.DataFrame(cells, columns=["layer", "head", "pos"])[::step].reset_index(drop=True)
        if positions == "all":
            library = measured(patching.get_act_patch_attn_head_out_all_pos, model, corrupted, cache, logit_diff)
        else:
            by_position = {"index_df": index[["layer", "pos", "head"]], "index_axis_names": None}
            library = measured(
                patching.get_act_patch_attn_head_out_by_pos, model, corrupted, cache, logit_diff, **by_position
            )
        by_hand = measured(peers.patch_heads_by_hand, model, clean, corrupted, columns, positions == "each")
        for peer, theirs, sample in (("transformer_lens.patching", library, step), ("by hand", by_hand, 1)):
            gap = np.abs(theirs.value.flatten().cpu().numpy() - ours.value[::sample]).max()
            require(gap < 1e-3, f"{peer} differs by {gap}")
            seconds = theirs.seconds * len(cells) / len(cells[::sample])
            print(
                f"heads at {positions} positions: {ours.seconds:.1f} s; {peer} {seconds:.1f} s{'*' * (sample > 1)}, "
                f"{seconds / ours.seconds:.1f}×, agreeing to {gap:.0e}",
                flush=True,
            )


def necessary_flops(model, pairs, positions):
    """Of GPT-2's blocks in a trace of heads: both sides once, and for each patch what it can change.

    In squares of the width, a block's weights are 1 for queries, 2 for keys and values, and 9 after attention.
    """
    n_layers, squares = model.cfg.n_layers, 0
    for source, target in pairs:
        n_changing = len(target) - int((source != target).nonzero()[0])
        squares += (len(target) + n_changing) * 12 * n_layers
        patched_and_reached = (
            [(n_changing, n_changing)] if positions == "all" else [(1, 1 + n) for n in range(n_changing)]
        )
        for (n_patched, n_reached), layer in itertools.product(patched_and_reached, range(n_layers)):
            if layer < n_layers - 1:  # in the last block, only the last token needs more than its key and value
                one_head = 9 * n_patched + 12 * n_reached * (n_layers - 2 - layer) + 2 * n_reached + 10
            else:
                one_head = 9 * (n_patched == n_reached)
            squares += model.cfg.n_heads * one_head
    return 2 * squares * model.cfg.d_model**2


def scale(_full):
    *_, trace = gpt2(10 * N_PAIRS)
    few, many = (measured(trace, n, "all") for n in (N_PAIRS, 10 * N_PAIRS))
    print(
        f"heads on {N_PAIRS} and {10 * N_PAIRS} pairs: {few.seconds:.1f} s and {many.seconds:.1f} s "
        f"({many.seconds / few.seconds:.1f}×); {few.megabytes:.0f} MB and {many.megabytes:.0f} MB"
    )


def long(_full):
    model, tokenizer = ml.load_model(SMALL), AutoTokenizer.from_pretrained(SMALL, padding_side="left")
    bare, facts = ml.Prompt(), ml.load_questions("facts")
    ml.capture(model, ["Who?"], prompt=bare, max_new_tokens=2)
    words = tokenizer.encode(" ".join(question.text for question in facts))
    for length in PROMPT_LENGTHS:
        run = measured(ml.capture, model, [tokenizer.decode(words[: length - 30])], prompt=bare)
        print(f"a prompt of {run.value.frame.prompt_tokens[0]:,} tokens: {run.seconds:.1f} s, {run.megabytes:.0f} MB")

    plain = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32).to(model.cfg.device).eval()
    asked = [f"Write a long and detailed essay on the history of {question.aliases[0]}." for question in facts[:32]]
    prompts = [ml.to_tokens(model, question, bare) for question in asked]
    for limit in ANSWER_LENGTHS:
        ours = measured(ml.capture, model, asked, prompt=bare, max_new_tokens=limit)
        frame = ours.value.frame
        print(
            f"32 answers of up to {limit} tokens (mean {frame.answer_tokens.mean():.0f}): {ours.seconds:.1f} s",
            flush=True,
        )
    for peer, generate in (("batched generate", peers.generate_batched), ("by hand", peers.generate_by_hand)):
        theirs = measured(generate, plain, tokenizer, prompts, limit)
        same = (frame.answer == theirs.value).sum()
        require(same >= 30, f"{peer} gives only {same} of the same answers")  # a near tie may flip in 8,192 tokens
        print(
            f"  {peer}: {theirs.seconds:.1f} s, {theirs.seconds / ours.seconds:.2f}×, {same} of 32 the same", flush=True
        )


if __name__ == "__main__":
    main()
