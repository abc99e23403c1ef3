"""Edges on indirect object identification: their cost, their agreement with exact patching, a circuit, and a peer.

python -m benchmarks.edges

Times are the process's CPU time, so that their ratios hold on a busy machine.
"""

import argparse
import time
from collections import Counter
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM

import metalocus as ml
from benchmarks.measure import measured, peak_megabytes, require
from tests import ioi

GPT2 = "openai-community/gpt2"
N_PAIRS, N_CHECKED, REPEATS = 16, 100, 2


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


def timed(call, *args, **kwargs):
    def with_seconds():
        start = time.process_time()
        return call(*args, **kwargs), time.process_time() - start

    run = measured(with_seconds)
    return replace(run, value=run.value[0], seconds=run.value[1])


def cost(model, pairs, task):
    """Beside transformers' forward pass over the targets, in one batch."""

    def trace(some_pairs, answers):
        return len(ml.trace_edges(model, some_pairs, check=0, **task | {"answers": answers}).cells)

    runs = [timed(trace, pairs, task["answers"]) for _ in range(REPEATS)]
    whole, many = peak_megabytes(), timed(trace, *ioi.pairs(model, 4 * len(pairs)))
    whole_of_many = peak_megabytes()
    plain = AutoModelForCausalLM.from_pretrained(model.original_model.name_or_path, dtype=torch.float32)
    plain, tokens = plain.to(model.cfg.device).eval(), torch.stack([target for _, target in pairs])
    with torch.no_grad():
        usual = min(timed(lambda: plain(tokens).logits.sum().item()).seconds for _ in range(REPEATS))
    seconds = min(run.seconds for run in runs)
    print(
        f"{runs[0].value:,} edges on {len(pairs)} pairs: {seconds:.1f} s, or {seconds / usual:.1f} forward passes; "
        f"{runs[-1].megabytes:.0f} MB beside the model, and {whole:.0f} MB in all. On four times as many pairs: "
        f"{many.seconds:.1f} s, {many.megabytes:.0f} MB and {whole_of_many:.0f} MB",
        flush=True,
    )


def agreement(model, pairs, task):
    """Of the largest estimates with exact patches, and of the heads on those edges with GPT-2's published circuit."""
    traced = ml.trace_edges(model, pairs, check=N_CHECKED, **task)
    largest, first = traced.cells.head(N_CHECKED), traced.cells.head(20)
    heads = {name.partition(".")[0] for name in [*largest.sender, *largest.receiver] if "H" in name}
    published = {f"L{layer}H{head}" for layer, head in ioi.CIRCUIT}
    print(
        f"r = {traced.agreement:.3f} on the {N_CHECKED} largest, and {first.recovered.corr(first.exact):.3f} on the "
        f"20. The {N_CHECKED} join {len(heads)} heads, and of the published {len(published)} they miss "
        f"{sorted(published - heads)}",
        flush=True,
    )


def circuit(model, pairs, task):
    for target in (0.8, 0.9):
        run = timed(ml.find_circuit, model, pairs, "edge", target=target, **task)
        print(f"target {target}, in {run.seconds:.0f} s: {run.value.finding}", flush=True)


def peer(model, pairs, task):
    """TransformerLens 4's plain attribution and its direct-path patching.

    Both take one pair at a time, so they run on the first, and their time is scaled up.
    """
    from transformer_lens.patching import get_act_patch_direct_path
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    source, target = (side[None] for side in pairs[0])
    right, wrong = (model.to_tokens(name, prepend_bos=False)[0, 0] for name in task["answers"][0])

    def difference(logits):
        return logits[0, -1, right] - logits[0, -1, wrong]

    def compare(what, theirs, their_seconds, **options):
        def trace(n_pairs):
            answers = {"answers": task["answers"][:n_pairs]}
            return ml.trace_edges(model, pairs[:n_pairs], check=0, **task | answers, **options).cells

        ours = trace(1).set_index(["sender", "receiver"]).change.to_dict()
        gap = max(abs(ours[edge] - change) for edge, change in theirs.items())
        require(gap < 1e-3 and len(ours) == len(theirs), f"{what} differs from TransformerLens's by {gap:.2g}")
        seconds = timed(trace, len(pairs)).seconds
        print(
            f"{what}, {len(theirs):,} edges: {seconds:.1f} s, which is {len(pairs) * their_seconds / seconds:.1f} "
            f"times as fast as TransformerLens; they differ by {gap:.1g}",
            flush=True,
        )

    attributed = timed(attribution_patch, model, source, target, difference, EdgeAttributionConfig("edge"))
    by_edge = Counter()
    for (sender, receiver), score in attributed.value.edge_scores.items():  # it has an edge for each token
        by_edge[name_of(sender), name_of(receiver)] += score
    compare("The plain gradient", by_edge, attributed.seconds, steps=1)

    layer, later = 2 * model.cfg.n_layers // 3 - 1, range(2 * model.cfg.n_layers // 3, model.cfg.n_layers)

    @torch.no_grad()
    def direct_paths():
        (_, given), (logits, own) = model.run_with_cache(source), model.run_with_cache(target)
        patched = get_act_patch_direct_path(model, target, given, own, difference, layer, 3, verbose=False)
        return (patched - difference(logits)).tolist()

    paths, sender = timed(direct_paths), f"L{layer}H3"
    by_edge = {(sender, f"L{b}H{head}.q"): change for b in later for head, change in enumerate(paths.value[b])}
    queries = [ml.Site("query", block) for block in later]
    compare("Exact patches", by_edge, paths.seconds, senders=sender, receivers=queries, method="patch")


def name_of(node):
    """Ours, for a node of TransformerLens's graph."""
    if node.head is not None:
        return f"L{node.layer}H{node.head}" + ("" if node.kind == "attn_head_out" else f".{node.kind[0]}")
    return {"embed": "embedding", "logits": "logits"}.get(node.kind, f"L{node.layer} {node.kind}")


if __name__ == "__main__":
    main()
