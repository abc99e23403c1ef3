"""Edges on indirect object identification: their cost, their agreement with exact patching, a circuit, and a peer.

python -m benchmarks.edges
"""

import argparse
import time
from collections import Counter

import torch
from transformers import AutoModelForCausalLM

import metalocus as ml
from benchmarks.measure import measured, peak_megabytes, require
from tests import ioi

GPT2 = "openai-community/gpt2"
N_PAIRS, N_CHECKED, REPEATS = 16, 100, 3


def main():
    parts = {part.__name__: part for part in (cost, agreement, circuit, peer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--pairs", type=int, default=N_PAIRS)
    args = parser.parse_args()
    model = ml.load_model(args.model)
    pairs, answers = ioi.pairs(model, args.pairs)
    for name in args.only:
        parts[name](model, pairs, {"metric": "logit_diff", "answers": answers})


def cost(model, pairs, task):
    """Beside transformers' forward pass over the targets, in one batch."""

    def trace(times=1):
        more = task | {"answers": task["answers"] * times}
        return len(ml.trace_edges(model, pairs * times, check=0, **more).cells)

    runs = [measured(trace) for _ in range(REPEATS)]
    whole, many = peak_megabytes(), measured(trace, 4)
    plain = AutoModelForCausalLM.from_pretrained(model.original_model.name_or_path, dtype=torch.float32)
    plain, tokens = plain.to(model.cfg.device).eval(), torch.stack([target for _, target in pairs])
    with torch.no_grad():
        usual = min(measured(lambda: plain(tokens).logits.sum().item()).seconds for _ in range(REPEATS))
    seconds = min(run.seconds for run in runs)
    print(
        f"{runs[0].value:,} edges on {len(pairs)} pairs: {seconds:.1f} s, or {seconds / usual:.1f} forward passes; "
        f"{runs[-1].megabytes:.0f} MB beside the model, and {whole:.0f} MB in all. On four times as many pairs: "
        f"{many.seconds:.1f} s and {many.megabytes:.0f} MB",
        flush=True,
    )


def agreement(model, pairs, task):
    """Pearson's r between estimate and exact patch, on the edges with the largest estimates."""
    traced = ml.trace_edges(model, pairs, check=N_CHECKED, **task)
    first = traced.cells.head(20)
    print(
        f"r = {traced.agreement:.3f} on the {N_CHECKED} largest, and {first.recovered.corr(first.exact):.3f} on the 20"
    )


def circuit(model, pairs, task):
    for target in (0.8, 0.9):
        run = measured(ml.find_circuit, model, pairs, "edge", target=target, **task)
        print(f"target {target}, in {run.seconds:.0f} s: {run.value.finding}", flush=True)


def peer(model, pairs, task):
    """TransformerLens 4's plain attribution and its direct-path patching, on the first pair."""
    from transformer_lens.patching import get_act_patch_direct_path
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    (source, target), one = (side[None] for side in pairs[0]), task | {"answers": task["answers"][:1]}
    right, wrong = (model.to_tokens(name, prepend_bos=False)[0, 0] for name in task["answers"][0])

    def difference(logits):
        return logits[0, -1, right] - logits[0, -1, wrong]

    def compare(what, ours, theirs, seconds):
        cells = ours.value.set_index(["sender", "receiver"]).change
        gap = max(abs(cells[edge] - change) for edge, change in theirs.items())
        require(gap < 1e-3 and len(cells) == len(theirs), f"{what} differs from TransformerLens's by {gap:.2g}")
        print(
            f"{what}: {ours.seconds:.1f} s, and {seconds:.1f} s in TransformerLens; they differ by {gap:.1g}",
            flush=True,
        )

    ours = measured(lambda: ml.trace_edges(model, pairs[:1], steps=1, check=0, **one).cells)
    theirs = measured(attribution_patch, model, source, target, difference, EdgeAttributionConfig("edge"))
    by_edge = Counter()
    for (sender, receiver), score in theirs.value.edge_scores.items():
        by_edge[name_of(sender), name_of(receiver)] += score
    compare(f"the plain gradient of {len(by_edge):,} edges", ours, by_edge, theirs.seconds)

    layer, later = 2 * model.cfg.n_layers // 3 - 1, range(2 * model.cfg.n_layers // 3, model.cfg.n_layers)
    queries = [ml.Site("query", block) for block in later]
    ours = measured(
        lambda: ml.trace_edges(model, pairs[:1], senders=f"L{layer}H3", receivers=queries, method="patch", **one).cells
    )
    with torch.no_grad():
        start = time.perf_counter()
        (_, given), (logits, own) = model.run_with_cache(source), model.run_with_cache(target)
        patched = get_act_patch_direct_path(model, target, given, own, difference, layer, 3, verbose=False)
        seconds, changes = time.perf_counter() - start, patched - difference(logits)
    by_edge = {(f"L{layer}H3", f"L{b}H{h}.q"): change for b in later for h, change in enumerate(changes[b].tolist())}
    compare(f"exact patches of {len(by_edge)} edges", ours, by_edge, seconds)


def name_of(node):
    """Ours, for a node of TransformerLens's graph."""
    if node.head is not None:
        return f"L{node.layer}H{node.head}" + ("" if node.kind == "attn_head_out" else f".{node.kind[0]}")
    return {"embed": "embedding", "logits": "logits"}.get(node.kind, f"L{node.layer} {node.kind}")


if __name__ == "__main__":
    main()
