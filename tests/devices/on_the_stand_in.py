"""Every public call that takes a model, on a stand-in for a GPU. test_stand_in.py runs this in a process of its own.

Each call must take the same route as on the CPU and give the same numbers. Other tests compare those with transformers.
"""

import inspect
import shutil
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import torch
from accelerate import dispatch_model

import metalocus as ml
from metalocus.backends.backend import Backend
from metalocus.backends.identity import identify
from metalocus.engine.routes import Router
from tests.backends.users import loaded
from tests.devices.stand_in import DEVICE, copies_to_the_host
from tests.dictionaries import Bare
from tests.parity import COMPONENTS, ID_PAIRS
from tests.serve.servers import in_a_thread, words

pytestmark = pytest.mark.filterwarnings("ignore::metalocus.MetalocusWarning")

PROMPT = ml.Prompt("Question: {question}", chat=False)
QUESTIONS = [
    ml.Question(f"What is the capital of {country}?", [capital])
    for country, capital in [("France", "Paris"), ("Peru", "Lima"), ("Chad", "N'Djamena"), ("Fiji", "Suva")]
]
PAIRS = [(QUESTIONS[0], QUESTIONS[1]), (QUESTIONS[2], QUESTIONS[3])]
MANY_PAIRS = [(torch.tensor([5, 20 + number, 40]), torch.tensor([5, 60 + number, 40])) for number in range(8)]
DIRECTION = torch.linspace(-1, 1, 32)  # on the CPU, as a probe's is
AUTOENCODER = Bare(k=2)  # also on the CPU
HEAD, RESIDUAL = ml.Site("head", 1, 2), ml.Site("resid_post", 1)
ASKED = {"prompt": PROMPT}
BRIEFLY = ASKED | {"max_new_tokens": 3}


def captured(model, questions=QUESTIONS, **options):
    cache = ml.capture(model, questions, **BRIEFLY, **options)
    residuals = [cache.resid(2, position=position) for position in ("prompt", "answer", "answer_mean", "subject")]
    return [cache.frame, cache.tokens, cache.locality, *residuals]


def edited(model):
    def project_out(x):
        direction = DIRECTION.to(x.device) / DIRECTION.norm()
        return x - (x @ direction)[:, None] * direction

    return ml.edit(model, {ml.Site("resid_post", 1, position="all"): project_out, HEAD: lambda x: 2 * x})


def answered(model):
    cache = ml.capture(model, [f"What is {number}?" for number in range(8)], **BRIEFLY).relabel([True, False] * 4)
    return ml.fit_abstainer(cache, "kl_score", coverage=0.5).answer(model, QUESTIONS)


def traced(model, components, **options):
    return [ml.trace(model, ID_PAIRS, component, layers=[1], **options) for component in components]


def with_features(model):
    features, directions = ml.Features(AUTOENCODER), ml.Features(torch.stack([DIRECTION, DIRECTION**2]), "mlp_out", 0)
    both = [*traced(model, [features], method="attribution", check=2)[0].top(1), *directions]
    return [
        ml.generate(model, QUESTIONS, ablate=both, steer={features[0]: 2}, n_random=1, **BRIEFLY),
        ml.find_circuit(model, MANY_PAIRS, [features, directions], metric="kl", n_random=1),
        traced(ml.edit(model, {directions[0].at("all"): torch.tanh}), [features], method="attribution", check=0),
    ]


# Under the name of each public function, then a slash and which of its uses this is.
CALLS = {
    "to_tokens": lambda model: ml.to_tokens(model, "Who?"),
    "capture": lambda model: captured(model, hooks=["hook_mlp_out"]),
    "capture/responses": lambda model: ml.capture(model, [ml.Question("Who?", response="The opera")], **ASKED),
    "capture/and a patch": lambda model: [captured(model, QUESTIONS[:2]), traced(model, ["resid_pre"])],
    "capture/samples": lambda model: ml.capture(model, QUESTIONS, samples=3, **BRIEFLY).samples,
    "capture/abstainer": answered,
    "activations": lambda model: ml.activations(model, QUESTIONS, [HEAD], **ASKED)[HEAD],
    "edit": lambda model: [captured(edited(model)), traced(edited(model), ["resid_pre"], method="attribution")],
    "show_attention": lambda model: ml.show_attention(model, "Who?", **ASKED),
    "patch_sweep": lambda model: ml.patch_sweep(model, PAIRS, layers=[0, 2], alphas=[0, 1], **ASKED),
    "steer_sweep": lambda model: ml.steer_sweep(model, QUESTIONS, DIRECTION, 1, [-1, 1], n_random=2, **ASKED),
    "trace": lambda model: traced(model, COMPONENTS, positions="differing"),
    "trace/attribution": lambda model: traced(model, ["head", "mlp_out"], method="attribution", check=2),
    "trace/direct": lambda model: traced(model, ["head", "neuron"], method="direct", metric="logit_diff"),
    "trace/metrics": lambda model: [
        ml.trace(model, PAIRS, metric=metric, **ASKED) for metric in ("kl", "gold_logprob", "answer_logprob")
    ],
    "trace/features": with_features,
    "logit_lens": lambda model: ml.logit_lens(model, QUESTIONS, **ASKED),
    "find_circuit": lambda model: ml.find_circuit(model, MANY_PAIRS, layers=[2], n_random=2),
    "trace_edges": lambda model: ml.trace_edges(model, ID_PAIRS, check=5, steps=2).cells.head(5),
    "find_circuit/edges": lambda model: (
        ml.find_circuit(model, MANY_PAIRS, "edge", metric="kl", target=0.1, n_random=1).curve
    ),
    "confidence_neurons": lambda model: ml.confidence_neurons(model, QUESTIONS, k=2, n_random=2, **ASKED).frame.drop(
        columns=["low", "high"]
    ),
    "ablate": lambda model: ml.ablate(model, QUESTIONS, [HEAD], n_random=2, **BRIEFLY),
    "generate": lambda model: ml.generate(model, QUESTIONS, steer={RESIDUAL: DIRECTION}, n_random=2, **BRIEFLY),
    "generate/edit": lambda model: ml.generate(model, QUESTIONS, edit={RESIDUAL: lambda x: x.flip(-1)}, **BRIEFLY),
    "check": lambda model: ml.check(model).passed,
}
READ_WEIGHTS = ["capture", "trace_edges", "trace/direct", "trace/metrics", "logit_lens", "confidence_neurons"]
FIRST_PART = ["model.embed_tokens", "model.rotary_emb", "model.layers.0"]
SECOND_PART = ["model.layers.1", "model.layers.2", "model.norm", "lm_head"]


@pytest.fixture(scope="module")
def placed(folder):
    """`placed(how, family)` is a model on the CPU, on the device as a whole, split over both, or spilling over."""

    @cache
    def load(how, family="qwen2"):
        if how == "split":  # each device computes its own blocks, as two GPUs do
            model, tokenizer = loaded(folder(family))
            device_map = dict.fromkeys(FIRST_PART, "cpu") | dict.fromkeys(SECOND_PART, DEVICE)
            return ml.load_model(dispatch_model(model, device_map, main_device="cpu"), tokenizer=tokenizer)
        if how == "spilled":  # as device_map="auto" does: the device computes all, and fetches weights as it needs them
            device_map = dict.fromkeys(FIRST_PART, DEVICE) | dict.fromkeys(SECOND_PART, "cpu")
            return ml.load_model(folder(family), device_map=device_map)
        return ml.load_model(folder(family), device=DEVICE if how == "whole" else "cpu")

    return load


@cache
def outcome(name, model):
    """What the call gives, and the routes that it took."""
    routes, choose = set(), Router.choose

    def record(*args, **kwargs):
        routes.add(str(route := choose(*args, **kwargs)))
        return route

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Router, "choose", record)
        return CALLS[name](model), routes


def assert_same(ours, expected):
    ours, expected = (getattr(result, "frame", result) for result in (ours, expected))
    if isinstance(expected, list):
        for own, other in zip(ours, expected, strict=True):
            assert_same(own, other)
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(ours, expected, atol=1e-4, rtol=1e-3)
    else:
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3, check_device=False, equal_nan=True)


def test_the_stand_in_refuses_what_a_gpu_would():
    there, here = torch.ones(2, device=DEVICE), torch.ones(2)
    for mistake in (
        there.numpy,
        there.double,
        lambda: there + here,
        lambda: there.normal_(generator=torch.Generator()),
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()
    with copies_to_the_host() as sizes:
        assert (there + 1).tolist() == [2, 2]
    assert sizes == [8]


def waits(call):
    call()  # the self-check, and the model's identity
    with copies_to_the_host() as sizes:
        call()
    return len(sizes)


@pytest.mark.parametrize("how", ["plain", "samples", "edited"])
def test_the_host_waits_once_for_a_decoded_token(how, placed):
    model, direction = placed("whole"), DIRECTION.to(DEVICE)
    if how == "edited":
        model = ml.edit(model, {ml.Site("mlp_out", n, position="all"): lambda x: x + direction / 99 for n in range(3)})
    options = ASKED | ({"samples": 8} if how == "samples" else {})
    questions = [f"What is {number}?" for number in range(12)]
    assert ml.capture(model, questions, max_new_tokens=6, **options).frame.answer_tokens.max() == 6
    short, long = (waits(lambda n=n: ml.capture(model, questions, max_new_tokens=n, **options)) for n in (2, 6))
    assert long - short == 4


@pytest.mark.parametrize("call", ["patch", "attribution", "direct", "patch_sweep"])
def test_the_host_waits_for_no_pair_and_in_no_block(call, placed):
    def run(n_pairs, layers):
        if call == "patch_sweep":
            pairs = [(f"What is {number}?", f"Who is {number}?") for number in range(n_pairs)]
            return ml.patch_sweep(placed("whole"), pairs, layers=layers, alphas=[0, 1], controls=(), **ASKED)
        return ml.trace(placed("whole"), MANY_PAIRS[:n_pairs], "mlp_out", layers=layers, method=call)

    assert waits(lambda: run(2, [2])) == waits(lambda: run(8, [2])) == waits(lambda: run(8, [0, 1, 2])) > 0


def test_no_public_call_is_left_out():
    public = [getattr(ml, name) for name in ml.__all__]
    functions = [function for function in public if inspect.isfunction(function)]
    take_a_model = {f.__name__ for f in functions if next(iter(inspect.signature(f).parameters)) == "model"}
    assert take_a_model == {name.partition("/")[0] for name in CALLS}


@pytest.mark.parametrize(("name", "how"), [*product(CALLS, ["whole", "split"]), *product(READ_WEIGHTS, ["spilled"])])
def test_a_call_takes_the_tree_and_gives_the_cpus_numbers(name, how, placed):
    (ours, routes), (expected, cpu_routes) = outcome(name, placed(how)), outcome(name, placed("cpu"))
    assert routes == cpu_routes
    assert routes == {"tree"} or name in ("to_tokens", "show_attention")
    assert_same(ours, expected)


@pytest.mark.parametrize(
    ("family", "how", "route"),
    [
        ("gpt2", "whole", "tree"),
        ("mixtral", "whole", "tree"),
        ("phi3", "spilled", "tree"),
        ("bloom", "whole", "plain"),
        ("qwen3.5", "split", "plain"),
    ],
)
def test_other_families_and_routes(family, how, route, placed):
    ours, routes = outcome("capture/and a patch", placed(how, family))
    assert routes == {route}
    assert_same(ours, outcome("capture/and a patch", placed("cpu", family))[0])


def test_the_server_samples_and_scores_as_on_the_cpu(placed):
    cache = ml.capture(placed("cpu"), [f"What is {number}?" for number in range(8)], **BRIEFLY)
    abstainer = replace(ml.fit_abstainer(cache.relabel([True, False] * 4), "entropy", coverage=0.5), threshold=99.0)
    sampling = {"temperature": 1, "top_p": 0.9, "frequency_penalty": 0.5, "seed": 1}
    replies = {}
    for how in ("cpu", "whole", "split"):
        with in_a_thread(placed(how), abstainer) as server:
            replies[how] = words(server.ask("Who?", **sampling)), server.score("Who?", "The opera")["score"]
    text, score = replies["cpu"]
    assert text
    assert list(replies.values()) == [(text, pytest.approx(score, abs=1e-4))] * 3


def test_bfloat16_on_a_model_that_spills_passes_the_check(folder):
    """As a large model is loaded by default. The stand-in also refuses the float64 that a CPU may use for it."""
    device_map = dict.fromkeys(FIRST_PART, DEVICE) | dict.fromkeys(SECOND_PART, "cpu")
    checked = ml.check(ml.load_model(folder("qwen2"), dtype="bfloat16", device_map=device_map))
    assert (checked.route, checked.failed) == ("tree", [])


def test_a_model_is_recognised_without_fetching_its_weights(folder, placed):
    model = ml.load_model(folder("gpt2", seed=1), device=DEVICE)
    with copies_to_the_host() as sizes:
        identity = identify(Backend(model))
    assert sum(sizes) < 0.03 * sum(weight.nbytes for weight in model.original_model.parameters())
    assert identity.fingerprint == identify(Backend(ml.load_model(folder("gpt2", seed=1)))).fingerprint
    assert identity.fingerprint != identify(Backend(placed("whole", "gpt2"))).fingerprint
    model.original_model.get_input_embeddings().weight.data[300, 5] = 0
    assert identity.fingerprint != identify(Backend(model)).fingerprint


@pytest.mark.parametrize("how", ["whole", "split", "spilled"])
@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_what_was_stored_on_a_cpu_recognises_its_model(stored, how, placed, tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures" / stored, tmp_path / "run")
    abstainer, questions = (
        ml.Abstainer.load(run / "abstainers/kl_score.safetensors"),
        ml.Cache.open(run / "cache").questions[:2],
    )
    assert_same(abstainer.answer(placed(how), questions), abstainer.answer(placed("cpu"), questions))
