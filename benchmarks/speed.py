"""metalocus beside its peers: checks that the outputs agree, and prints times, ratios and peak memory.

    python -m benchmarks.speed --questions triviaqa-dev.tsv

A peer that would take minutes is timed on an even sample of its work and scaled, unless --full is given.
"""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import metalocus as ml
from benchmarks import peers
from benchmarks.measure import is_installed, matmul_rate, measured, require
from metalocus.backends.backend import Backend

PROMPT, ALPHAS, NEW_TOKENS = ml.Prompt(), np.linspace(0, 1, 11).tolist(), 16
N_PAIRS = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", default="triviaqa")
    parser.add_argument("--limit", type=int, default=128)
    parser.add_argument("--dtype")
    parser.add_argument("--full", action="store_true", help="run every peer on all of the work")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    model = ml.load_model(args.model, dtype=args.dtype)
    backend, tokenizer = Backend(model), AutoTokenizer.from_pretrained(args.model, padding_side="left")
    plain = AutoModelForCausalLM.from_pretrained(args.model, dtype=backend.dtype).to(backend.device).eval()
    ml.patch_sweep(model, [("Who?", "Why?")], controls=(), prompt=PROMPT)  # imports and first-call set-up, for all
    plain(torch.ones(2, 9, dtype=torch.long, device=backend.device))
    rate = matmul_rate(model)
    print(f"{args.model}, {backend.dtype}, {torch.get_num_threads()} threads, {rate / 1e9:.0f} GFLOP/s\n")
    print("| Work | Peer | Ours | Peer's | Ratio | Peak memory | Agreement |\n|---|---|---|---|---|---|---|")
    questions = ml.load_questions(args.questions, limit=args.limit)
    shares = patching(model, plain, tokenizer, args.full) | capturing(model, plain, tokenizer, questions, args.full)
    print("\n| Work | Necessary matrix products | Our share |\n|---|---|---|")
    for work, (flops, seconds) in shares.items():
        print(f"| {work} | {flops / rate:.1f} s | {flops / rate / seconds:.0%} |")


def row(work, peer, ours, theirs, agreement, scale=1.0):
    seconds = theirs.seconds * scale
    print(
        f"| {work} | {peer} | {ours.seconds:.1f} s | {seconds:.1f} s{'*' * (scale != 1)} "
        f"| {seconds / ours.seconds:.2f}× | {ours.megabytes:.0f} / {theirs.megabytes:.0f} MB | {agreement} |",
        flush=True,
    )


def patching(model, plain, tokenizer, full):
    capitals = [q.text for q in ml.load_questions("facts") if q.category == "capital"]
    pairs = list(zip(capitals[:N_PAIRS], capitals[-N_PAIRS:], strict=True))
    tokens = [[ml.to_tokens(model, question, PROMPT) for question in pair] for pair in pairs]
    n_layers, shares = model.cfg.n_layers, {}
    late = 2 * n_layers // 3
    rivals = [("TransformerLens", peers.patch_lens, model)]
    if is_installed("nnsight"):
        rivals.append(("nnsight", peers.patch_nnsight, plain))
    for work, layers in {f"patch, block {late}": [late], "patch, all blocks": list(range(n_layers))}.items():
        ours = measured(ml.patch_sweep, model, pairs, layers=layers, controls=(), prompt=PROMPT)
        entropy = ours.value.frame.entropy.to_numpy().reshape(len(pairs), len(layers), len(ALPHAS))
        step = 1 if full else N_PAIRS if len(layers) > 1 else 2
        for peer, patch, target in rivals:
            theirs = measured(patch, target, tokenizer, tokens[::step], layers, ALPHAS)
            gap = np.abs(theirs.value - entropy[::step]).max()
            require(gap < tolerance(model), f"{peer}'s entropies differ by {gap}")
            row(work, peer, ours, theirs, f"{gap:.0e} nats", step)
        leaves = len(pairs) * (len(ALPHAS) - 1)
        depth = distinct_tokens([t for pair in tokens for t in pair]) + leaves * sum(
            1 - (b + 1) / n_layers for b in layers
        )
        shares[work] = flops(model, depth, 2 * len(pairs) + leaves * len(layers)), ours.seconds
    return shares


def capturing(model, plain, tokenizer, questions, full):
    ours = measured(ml.capture, model, questions, prompt=PROMPT, max_new_tokens=NEW_TOKENS)
    frame = ours.value.frame
    tokens = [ml.to_tokens(model, question, PROMPT) for question in questions]
    by_length = np.argsort([t.shape[1] for t in tokens], kind="stable")
    sample = by_length if full else by_length[len(tokens) // 16 :: max(len(tokens) // 8, 1)]
    for peer, generate, target, rows in [
        ("transformers' generate, sorted batches of 32", peers.generate_batched, plain, by_length),
        ("TransformerLens, a question at a time", peers.generate_lens, model, sample),
    ]:
        theirs = measured(generate, target, tokenizer, [tokens[i] for i in rows], NEW_TOKENS)
        same = (frame.answer[rows] == theirs.value).sum()
        require(same == len(rows) or tolerance(model) > 1e-3, f"{peer} gives other answers")
        row("capture", peer, ours, theirs, f"{same} of {len(rows)} answers", len(tokens) / len(rows))

    # So slight a function leaves the answers as they were, and the work with them.
    d = torch.nn.functional.normalize(torch.ones(model.cfg.d_model, device=tokens[0].device), dim=0)
    sites = [ml.Site("resid_post", layer, position="all") for layer in range(model.cfg.n_layers)]
    edited = ml.edit(model, dict.fromkeys(sites, lambda x: x - 1e-4 * (x @ d)[:, None] * d))
    with_edits = measured(ml.capture, edited, questions, prompt=PROMPT, max_new_tokens=NEW_TOKENS)
    same = (with_edits.value.frame.answer == frame.answer).sum()
    row("capture, with a function at every block", "plain capture", with_edits, ours, f"{same} of {len(frame)} answers")

    generated = frame.answer_tokens.sum()
    return {"capture": (flops(model, distinct_tokens(tokens) + generated, len(tokens) + generated), ours.seconds)}


def distinct_tokens(prompts):
    return len({tuple(ids[: n + 1]) for ids in (tokens[0].tolist() for tokens in prompts) for n in range(len(ids))})


def flops(model, whole_depths, unembeddings):
    blocks = sum(weight.numel() for weight in model.blocks.parameters() if weight.ndim > 1)
    return 2 * (whole_depths * blocks + unembeddings * model.cfg.d_model * model.cfg.d_vocab)


def tolerance(model):
    return 1e-3 if Backend(model).dtype == torch.float32 else 0.3


if __name__ == "__main__":
    main()
