import pickle
from functools import cache
from importlib.metadata import version

import numpy as np
import pytest
import torch
import transformer_lens

import metalocus as ml
from metalocus.backends.wiring import Wiring
from metalocus.capturing.session import Session
from metalocus.intervene.edge_circuit import EdgeHalf, in_whole_paths
from metalocus.intervene.edge_graph import EdgeGraph
from metalocus.intervene.metrics import checked_metric
from metalocus.intervene.runner import Runner
from metalocus.intervene.token_pairs import as_sides, encode_pairs
from tests import dictionaries, ioi
from tests.backends import users
from tests.edge_oracle import Edges
from tests.oracle import Oracle

pytestmark = pytest.mark.filterwarnings("ignore:.*slower.*route", "ignore:The dictionary's reconstruction")

TWO = [
    (torch.tensor([5, 9, 20, 21, 40, 44]), torch.tensor([5, 9, 60, 61, 40, 44])),
    (torch.tensor([5, 30, 41, 77]), torch.tensor([5, 70, 41, 78])),
]
MANY = [(torch.tensor([5, 20 + n, 40, 44]), torch.tensor([5, 60 + n, 40, 44])) for n in range(16)]
WITH_AN_ORACLE = ["gpt2", "llama", "qwen2", "qwen3", "phi3", "gpt_neox", "olmo2", "gemma2", "gemma3", "granite"]


def entropy(logits):
    return torch.distributions.Categorical(logits=logits[-1]).entropy()


@pytest.fixture(scope="module")
def both(folder):
    return cache(lambda family: (ml.load_model(folder(family)), Edges(Oracle(folder(family)))))


def changes(traced, column="change"):
    return traced.cells.set_index(["sender", "receiver"])[column]


def exact_change(oracle, pairs, sender, receiver):
    moved = [
        entropy(oracle.patched(target, receiver, oracle.differences(source, target)[sender]))
        - entropy(oracle.patched(target, None, 0))
        for source, target in pairs
    ]
    return np.mean(moved)


def assert_edges_are_exact(model, oracle, pairs=TWO):
    """Every estimate, and an exact patch of the largest edge into each kind of receiver."""
    traced = ml.trace_edges(model, pairs, check=3, steps=2)
    by_pair = [oracle.estimates(*pair, entropy, steps=2) for pair in pairs]
    expected = {edge: np.mean([own[edge] for own in by_pair]) for edge in by_pair[0]}
    assert changes(traced).to_dict() == pytest.approx(expected, abs=1e-4)
    first = traced.cells.iloc[2]
    assert first.exact * traced.gap.value == pytest.approx(exact_change(oracle, pairs, *first[:2]), abs=1e-4)

    from_heads = traced.cells[traced.cells.sender.str.contains("H")]
    chosen = from_heads.groupby(from_heads.receiver.str[-2:]).head(1)
    patched = changes(ml.trace_edges(model, pairs, senders=chosen.sender, receivers=chosen.receiver, method="patch"))
    assert len(chosen) == 5
    for edge in zip(chosen.sender, chosen.receiver, strict=True):
        assert patched[edge] == pytest.approx(exact_change(oracle, pairs, *edge), abs=1e-4)


def sets_of(model, pairs, metric="entropy"):
    session = Session(model, None)
    encoded = encode_pairs(session, as_sides(pairs), [([7, 8], [9])] * len(pairs))
    return EdgeHalf.of(Runner(session), encoded, checked_metric(metric), ["edge"], "all", "all", None)


def assert_sets_are_exact(model, oracle, pairs=TWO):
    half = sets_of(model, pairs)
    everything = np.arange(len(half.graph))
    some = everything[np.random.default_rng(0).random(len(everything)) < 0.7]
    names = set(half.graph.frame(some)[["sender", "receiver"]].itertuples(index=False, name=None))
    for pair, ours in zip(pairs, half.changes([everything[:0], everything, some], [some]), strict=True):
        source, target = (entropy(oracle.patched(side, None, 0)) for side in pair)
        kept = entropy(oracle.circuit(*pair, lambda *edge: edge in names))
        cut = entropy(oracle.circuit(*pair, lambda *edge: edge not in names))
        assert ours == pytest.approx(np.array([0, source - target, kept - target, cut - source]), abs=1e-4)


@pytest.mark.parametrize("family", WITH_AN_ORACLE)
def test_estimates_patches_and_sets_equal_plain_hooks(family, both):
    assert_edges_are_exact(*both(family))
    assert_sets_are_exact(*both(family))


@pytest.mark.parametrize("family", ["mixtral", "opt", "gptj", "bloom"])
def test_in_other_families_all_edges_give_the_source_and_none_the_target(family, folder):
    model = ml.load_model(folder(family))
    half = sets_of(model, TWO)
    gaps = ml.trace(model, TWO, layers=0).frame.eval("source - target")
    found = half.changes([np.arange(0), np.arange(len(half.graph))])
    assert found == pytest.approx(np.column_stack([0 * gaps, gaps]), abs=1e-4)


def test_edges_are_counted_as_the_field_counts_them(both):
    def count(n_layers, n_heads, n_groups, parallel=False):
        before = [1 + layer * (n_heads + 1) for layer in range(n_layers + 1)]
        return sum(n * (n_heads + 2 * n_groups + 1) + n_heads * (not parallel) for n in before[:-1]) + before[-1]

    assert count(12, 12, 12) == 32_491
    for family, shape in {"gpt2": (3, 4, 4), "llama": (3, 4, 2), "gpt_neox": (3, 4, 4, True)}.items():
        assert len(EdgeGraph.of(Wiring(Session(both(family)[0], None).backend))) == count(*shape)


def test_a_text_past_a_window_and_a_small_budget_give_the_same_numbers(both):
    model, oracle = both("gemma2")
    opening = torch.arange(100, 140)
    assert_edges_are_exact(model, oracle, [TWO[1], (opening, torch.cat([opening[:3], opening[3:] + 50]))])
    whole, in_parts = (changes(ml.trace_edges(model, MANY, check=0, token_budget=budget)) for budget in (None, 16))
    assert in_parts.to_dict() == pytest.approx(whole.to_dict(), abs=1e-5)


def test_a_fed_answer_is_patched_too(model):
    half = sets_of(model, TWO, "answer_logprob")
    traced = ml.trace(model, TWO, layers=0, metric="answer_logprob", answers=[([7, 8], [9])] * 2)
    found = half.changes([np.arange(len(half.graph))])[:, 0]
    assert found == pytest.approx(traced.frame.eval("source - target"), abs=1e-4)


@pytest.mark.parametrize("position", ["all", "subject", -1])
def test_unequal_pairs_and_moved_senders_are_aligned_as_in_a_trace(position, model):
    pairs = [(torch.tensor([5, 20, 21, 22, 40, 44]), torch.tensor([5, 60, 40, 44])), TWO[0]]
    pairs.append(pairs[0][::-1])
    site = ml.Site("head", 1, 2, position)
    edges = ml.trace_edges(model, pairs, senders=site, steps=1, check=0).cells
    assert set(edges.sender) == {"L1H2" if position == "all" else f"L1H2@{position}"}
    last = ml.Site("mlp_out", 2, position=position)  # its one edge is all that it does
    alone = ml.trace_edges(model, pairs, senders=last, method="patch").cells
    patched = ml.trace(model, pairs, "mlp_out", layers=2, positions=position).cells
    assert alone.exact.tolist() == pytest.approx(patched.recovered.tolist(), abs=1e-4)


@pytest.mark.parametrize("position", ["subject", 3, "last"])
@pytest.mark.parametrize("kind", ["direction", "autoencoder"])
def test_a_feature_sends_its_change_of_activation_times_its_row(kind, position, both):
    model, oracle = both("llama")
    (source, target), sae = TWO[0], dictionaries.Bare("blocks.0.hook_resid_post", k=48)
    streams = [oracle.model(side[None], output_hidden_states=True).hidden_states[1][0].detach() for side in TWO[0]]
    if kind == "direction":
        row = torch.nn.functional.normalize(torch.linspace(-1, 2, 32), dim=0)
        site, moved = ml.Features(3 * row, "resid_post", 0)[0], (streams[0] - streams[1]) @ row
    else:
        by_feature = sae.encode(streams[0]) - sae.encode(streams[1])
        feature = int(by_feature[3].abs().argmax())
        site, moved, row = ml.Features(sae)[feature], by_feature[:, feature], sae.writer[feature]
    if position != "last":  # the subject's last token is token 3
        moved = moved * (torch.arange(len(target)) == 3)
    cells = ml.trace_edges(model, [(source, target)], senders=[site.at(position)], method="patch").cells
    assert len(cells) == 2 * 9 + 1
    for edge in cells.itertuples():
        expected = entropy(oracle.patched(target, edge.receiver, moved[:, None] * row))
        assert edge.change == pytest.approx(float(expected - entropy(oracle.patched(target, None, 0))), abs=1e-4)
    assert cells.change.abs().max() > 1e-3


def test_names_and_sites_choose_senders_and_receivers(model):
    def ends(**options):
        cells = ml.trace_edges(model, TWO[:1], check=0, steps=1, **options).cells
        return set(cells.sender), set(cells.receiver)

    by_name = ends(senders=["embedding", "L0H1", "L0 mlp_out"], receivers=["L2H3", "L1 mlp_in", "L1H0.k"])
    assert by_name == ({"embedding", "L0H1", "L0 mlp_out"}, {"L2H3.q", "L2H1.k", "L2H1.v", "L1 mlp_in", "L1H0.k"})
    senders = [ml.Site("resid_pre", 0), ml.Site("head", 0, 1), ml.Site("mlp_out", 0)]
    assert by_name == ends(
        senders=senders, receivers=[ml.Site("head", 2, 3), ml.Site("mlp_out", 1), ml.Site("key", 1, 0)]
    )
    moved = {"embedding@subject", "L0H1@-1", "L0 mlp_out@3"}  # as a result names them
    assert ends(senders=moved)[0] == moved
    assert ends(layers=2, receivers="logits")[0] == {"embedding", "L2 mlp_out", *(f"L2H{head}" for head in range(4))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"senders": "L1H0", "receivers": "L1H1.q"}, "L1H1.q does not come after L1H0"),
        ({"senders": ["L0H0", "L2 mlp_out"], "receivers": "L2 mlp_in"}, "L2 mlp_in does not come after L2 mlp_out"),
        ({"senders": "L1H0", "receivers": ["logits", "L0 mlp_in"]}, "L0 mlp_in does not come after L1H0"),
        ({"senders": "L1H0.q"}, "is not a sender"),
        ({"senders": ml.Site("neuron", 0, 1)}, "is not a sender"),
        ({"senders": "logits"}, "is not a sender"),
        ({"senders": "L0H1@end"}, "no position 'end'"),
        ({"senders": [3]}, "is not a sender"),
        ({"senders": []}, "senders is empty"),
        ({"senders": "L7H0"}, "no layer 7"),
        ({"senders": ml.Site("head", 0, 0, 0)}, "has nothing to send"),
        ({"senders": ml.Site("head", 0, 0, 9)}, "no position 9"),
        ({"senders": ml.Features(torch.ones(5), "resid_post", 0)[0]}, "width"),
        ({"receivers": "embedding"}, "is not a receiver"),
        ({"receivers": "L1H2.k"}, "That of head 2 is L1H1.k"),
        ({"receivers": ml.Site("query", 1, 0, "subject")}, "reads at all tokens"),
        ({"method": "direct"}, "receiver 'logits'"),
        ({"positions": "last"}, "all tokens at once"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, message, model, monkeypatch):
    monkeypatch.delattr(Session, "run")
    with pytest.raises(ml.MetalocusError, match=message):
        ml.trace_edges(model, TWO, **options)


def test_a_shared_value_is_explained_wherever_it_is_named(model, both):
    def said(own):
        edges = ml.trace_edges(own, MANY[:2], senders="L0H3", receivers="L2H1.v", method="patch")
        values = ml.trace(own, MANY[:2], "value", layers=2, positions="all")
        return ["L2H1.v is the value of L2H2 to L2H3" in words for words in (edges.finding, " ".join(values.caveats))]

    assert said(model) == [True, True]
    assert said(both("gpt2")[0]) == [False, False]


def test_a_parallel_block_has_no_edge_from_its_heads_to_its_mlp(both):
    with pytest.raises(ml.MetalocusError, match="runs beside its heads"):
        ml.trace_edges(both("gpt_neox")[0], TWO, senders="L1H0", receivers="L1 mlp_in")


def test_a_hybrid_is_refused(folder):
    with pytest.raises(ml.MetalocusError, match="are not defined: block 0"):
        ml.trace_edges(ml.load_model(folder("lfm2")), TWO)


def test_edits_and_hooks_of_senders_count_and_those_between_are_refused(folder):
    model, oracle = ml.load_model(folder("llama")), Edges(Oracle(folder("llama")))
    oracle.blocks[1].mlp.register_forward_hook(lambda _module, _inputs, output: output.tanh())
    assert_edges_are_exact(edited := ml.edit(model, {ml.Site("mlp_out", 1, position="all"): torch.tanh}), oracle)
    assert_sets_are_exact(edited, oracle)
    with model.hooks([("blocks.1.hook_mlp_out", lambda x, hook: x.tanh())]):
        assert_edges_are_exact(model, oracle)
        assert_sets_are_exact(model, oracle)

    with pytest.raises(ml.MetalocusError, match="it is edited at L1 resid_post"):
        ml.trace_edges(ml.edit(model, {ml.Site("resid_post", 1): torch.tanh}), TWO)
    for hook in ("0.hook_resid_post", "2.hook_resid_post", "1.hook_attn_out", "1.attn.hook_v", "1.ln1.hook_out"):
        with (
            model.hooks([(f"blocks.{hook}", lambda x, hook: 0.9 * x)]),
            pytest.raises(ml.MetalocusError, match="hook of your own"),
        ):
            ml.trace_edges(model, TWO)


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_an_adapter_that_is_not_merged_counts(family, folder):
    from transformer_lens.model_bridge import TransformerBridge

    adapted, tokenizer = users.loaded(folder(family))
    oracle = Oracle(folder(family))
    torch.manual_seed(0)
    oracle.model = users.adapted(oracle.model).merge_and_unload()
    torch.manual_seed(0)
    inner = users.adapted(adapted).get_base_model()
    bridge = TransformerBridge.boot_transformers(str(folder(family)), hf_model=inner, tokenizer=tokenizer)
    assert_edges_are_exact(bridge, Edges(oracle))


def test_folded_weights_give_the_same_edges(folder, both):
    model = ml.load_model(folder("gpt2"))
    model.enable_compatibility_mode(disable_warnings=True)
    assert_edges_are_exact(model, both("gpt2")[1])


@pytest.mark.skipif(not version("transformer-lens").startswith("3."), reason="removed in TransformerLens 4")
def test_a_hooked_transformer_equals_plain_hooks(folder, both):
    from tests.engine.test_hooks import hooked

    config = transformer_lens.HookedTransformerConfig(
        **{"n_layers": 3, "d_model": 32, "n_ctx": 256, "d_head": 8, "d_mlp": 48, "d_vocab": 384, "act_fn": "silu"},
        **{"n_key_value_heads": 2, "gated_mlp": True, "normalization_type": "RMS", "final_rms": True, "eps": 1e-6},
        positional_embedding_type="rotary",
        rotary_dim=8,
    )
    model = hooked(config, Oracle(folder("qwen2")), "convert_qwen2_weights")
    assert_edges_are_exact(model, both("qwen2")[1])
    assert_sets_are_exact(model, both("qwen2")[1])
    assert not model.cfg.use_hook_mlp_in

    sizes = {"n_layers": 2, "d_model": 32, "n_ctx": 16, "d_head": 8, "d_vocab": 384}
    config = transformer_lens.HookedTransformerConfig(**sizes, attn_only=True)
    assert len(ml.trace_edges(transformer_lens.HookedTransformer(config, model.tokenizer), TWO).cells) == 81


def test_bfloat16_is_near_float32_and_reports_its_noise(folder, model):
    rounded, exact = (
        ml.trace_edges(own, MANY, metric="kl") for own in (ml.load_model(folder("qwen2"), dtype="bfloat16"), model)
    )
    assert changes(rounded).corr(changes(exact)) > 0.98
    assert "rounding in half precision" in rounded.caveats[-1]


def test_the_weights_gain_no_gradient_and_no_hook_stays(model):
    ml.trace_edges(model, TWO)
    assert all(weight.grad is None for weight in model.original_model.parameters())
    assert not Session(model, None).backend.runs_users_code


def test_a_result_holds_neither_the_model_nor_the_metric(model):
    traced = ml.trace_edges(model, TWO, metric=lambda logits, _: logits[:, 7], check=1, steps=1)
    assert pickle.loads(pickle.dumps(traced)).finding == traced.finding


def test_what_is_kept_does_not_grow_with_the_pairs(model):
    pairs = torch.randint(4, 300, (40, 2, 3), generator=torch.Generator().manual_seed(0))
    traced = ml.trace_edges(model, pairs, check=0, steps=1)
    assert traced._effects.sums.shape == (32, len(traced.cells))
    halves = [changes(ml.trace_edges(model, half, check=0, steps=1)) for half in (pairs[:20], pairs[20:])]
    assert changes(traced).to_dict() == pytest.approx((sum(halves) / 2).to_dict(), abs=1e-5)


def test_a_batch_that_is_tried_again_counts_once(model, monkeypatch):
    from metalocus.intervene import edge_runs

    expected, scores, calls = changes(ml.trace_edges(model, MANY, check=0)), edge_runs._scores, iter(range(99))

    def failing_once(*args):
        if next(calls) == 5:
            raise torch.OutOfMemoryError
        return scores(*args)

    monkeypatch.setattr(edge_runs, "_scores", failing_once)
    assert changes(ml.trace_edges(model, MANY, check=0)).to_dict() == pytest.approx(expected.to_dict(), abs=1e-5)


def test_gpt2s_ioi_edges_and_their_circuit_are_the_published_ones():
    model = ml.load_model("openai-community/gpt2")
    pairs, answers = ioi.pairs(model, 16)
    traced = ml.trace_edges(model, pairs, metric="logit_diff", answers=answers, check=10)
    assert len(traced.cells) == 32_491
    assert {("L9H9", "logits"), ("embedding", "L0 mlp_in"), ("L9H6", "logits")} <= set(traced.top(5))
    assert ("L10H7", "logits") in traced.top(5, either_way=True)
    assert "what L9H9 passes to the logits makes" in traced.finding
    assert traced.cells.exact.notna().tolist()[:11] == [True] * 10 + [False]
    assert traced.agreement == pytest.approx(traced.cells.recovered.corr(traced.cells.exact), abs=1e-5)
    assert traced.agreement > 0.9

    circuit = ml.find_circuit(model, pairs[:12], "edge", target=0.5, metric="logit_diff", answers=answers[:12])
    assert "recovers more than 19 random sets" in circuit.finding
    assert circuit.random < 0.1


def test_without_a_gap_no_edge_is_said_to_matter(model):
    same = ml.trace_edges(model, [(source, source) for source, _ in MANY])
    assert same.finding.startswith("There is no gap")
    assert same.cells.recovered.isna().all()
    assert same.html()
    assert "too few pairs" in ml.trace_edges(model, TWO).finding
    claims = 0
    for seed in range(5):
        sides = torch.randint(4, 300, (12, 2, 3), generator=torch.Generator().manual_seed(seed))
        claims += ml.trace_edges(model, sides, check=0, steps=1).cells.significant.any()
    assert claims == 0


def test_a_poor_estimate_shows(model):
    """Small ripples on a metric swamp its gradient, and hardly move its value."""

    def rippled(logits, pair):
        return logits[:, 7] + 0.01 * torch.sin(3000 * logits[:, 8])

    assert "do not rely on the estimates" in ml.trace_edges(model, MANY, metric=rippled).finding
    linear = ml.trace_edges(
        model, MANY, senders="L2H0", metric=lambda logits, _: logits[:, 7], receivers=["logits"], steps=1
    )
    assert "do not rely" not in linear.finding


def test_a_circuit_of_edges_is_scored_on_held_out_pairs_as_plain_hooks_score_it(both):
    (model, oracle), seen = both("llama"), []
    logits = [[oracle.patched(side, None, 0)[-1] for side in pair] for pair in MANY]
    signs = torch.stack([source - target for source, target in logits])

    def metric(rows, pair):
        seen.append(set(pair.tolist()))
        return (rows * signs[pair]).mean(-1)

    circuit = ml.find_circuit(model, MANY, "edge", target=0.5, metric=metric)
    curve, held_out = circuit.curve.set_index("size").choosing, set().union(*seen[-2:])
    assert curve[len(circuit.edges)] >= 0.5 > curve[curve.index < len(circuit.edges)].max()
    assert len(held_out) == 8
    totals = np.zeros(4)
    for number in held_out:
        runs = [
            oracle.circuit(*MANY[number], lambda *edge, live=live: (edge in circuit.edges) == live)[-1]
            for live in (True, False)
        ]
        totals += [(run * signs[number]).mean().item() for run in (*logits[number], *runs)]
    source, target, kept, cut = totals
    assert circuit.recovered == pytest.approx((kept - target) / (source - target), abs=1e-4)
    assert circuit.necessity.value == pytest.approx((source - cut) / (source - target), abs=1e-4)
    assert "not shown to recover more than 19 random sets" in circuit.finding  # any of its few heads will do
    assert {str(site) for site in circuit.sites} == {edge.sender for edge in circuit.edges} - {"embedding"}
    assert circuit.frame.alone.abs().is_monotonic_decreasing


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_an_edge_waits_for_a_whole_path_and_no_set_recovers_less_for_that(family, both):
    half = sets_of(both(family)[0], TWO)
    order = np.random.default_rng(0).permutation(len(half.graph))
    waited, names = in_whole_paths(half.graph, order), half.graph.frame(np.arange(len(order)))

    def senders_behind(receiver):
        if receiver.endswith((".k", ".v")) and family == "llama":
            return {f"{receiver[:3]}{2 * int(receiver[3]) + head}" for head in (0, 1)}
        return {receiver.partition(".")[0].replace("mlp_in", "mlp_out")}

    def without_dead_ends(edges):
        ends = {edge: (names.sender[edge], senders_behind(names.receiver[edge])) for edge in edges}
        fed = {"embedding"}.union(*(behind for _, behind in ends.values()))
        heard = {"logits", *(sender for sender, _ in ends.values())}
        kept = {edge for edge, (sender, behind) in ends.items() if sender in fed and behind & heard}
        return kept if kept == set(edges) else without_dead_ends(kept)

    sizes = {size: len(without_dead_ends(order[:size])) for size in (20, 40, 80, len(order))}
    assert 0 < sizes[40] < 40
    for size, n_joined in sizes.items():
        assert set(waited[:n_joined]) == without_dead_ends(order[:size])
    whole, pruned = half.changes([order[:80], waited[: sizes[80]]]).T
    assert np.abs(whole).min() > 1e-3
    assert pruned == pytest.approx(whole, abs=1e-5)


def test_random_sets_keep_a_circuits_blocks_and_paths(model):
    half, rng = sets_of(model, TWO), np.random.default_rng(0)
    names = half.graph.frame(np.arange(len(half.graph)))
    path = names.index[(names.sender + names.receiver).isin(["embeddingL0H1.v", "L0H2L2H3.q", "L2H3logits"])].to_numpy()
    drawn = half.random_sets(path, 9, rng)
    assert len({tuple(edges) for edges in [path, *drawn]}) == 10
    for edges in drawn:
        (_, value), (first, query), (second, _) = names.loc[edges, ["sender", "receiver"]].to_numpy()
        assert (value, query) == (f"L0H{int(first[-1]) // 2}.v", f"{second}.q")
    assert [len(edges) for edges in half.random_sets(np.array([len(names) - 1]), 3, rng)] == [1] * 3  # an MLP's
    assert half.random_sets(names.index.to_numpy(), 3, rng) == []


def test_no_gap_gives_no_circuit_of_edges_and_bad_input_is_refused(model):
    sides = torch.randint(4, 300, (12, 2, 4), generator=torch.Generator().manual_seed(0))
    nothing = ml.find_circuit(model, sides, "edge")
    assert (nothing.edges, nothing.finding[:20]) == ([], "No circuit was found")
    assert nothing.html()
    for pairs, component, options, message in [
        ([*MANY, (TWO[0][0], TWO[1][0])], "edge", {}, r"pairs\[16\] have 6 and 4 tokens.*equal_length=True"),
        (MANY, ["edge", "head"], {}, "alone"),
        (MANY, "edge", {"layers": 1}, "all blocks"),
        (MANY, "edge", {"positions": "each"}, "all tokens"),
        (MANY[:3], "edge", {}, "too few pairs"),
    ]:
        with pytest.raises(ml.MetalocusError, match=message):
            ml.find_circuit(model, pairs, component, **options)
