"""What a program can rely on, as plain data. `python -m tests.releases.interface` prints it, to pin a release."""

import inspect
import json
import tempfile
import warnings

import numpy as np
import pandas as pd
import typer

import metalocus as ml
from metalocus.cli import app
from metalocus.questions.load import load_pairs
from tests import zoo

PLAIN = (str, int, float, bool, type(None))


def parameters(function):
    """Each parameter as [name, kind, default]."""
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else _default(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _default(value):
    return repr(value) if isinstance(value, (*PLAIN, tuple)) else "given"


def functions():
    named = {name: getattr(ml, name) for name in ml.__all__} | {"load_pairs": load_pairs}
    made_by_users = ("Prompt", "Question")
    return {name: parameters(f) for name, f in named.items() if inspect.isfunction(f) or name in made_by_users}


def commands():
    """Each command's flags, with their defaults."""
    return {
        name: {p.opts[0]: _default(p.default) for p in command.params}
        for name, command in typer.main.get_command(app).commands.items()
    }


def members(value):
    """Each public member: a method's parameters, a frame's columns, or else nothing but its name."""
    found = {}
    for name in dir(value):
        if name.startswith("_") or (isinstance(value, list) and hasattr(list, name)):
            continue
        member = getattr(value, name)
        if isinstance(member, pd.DataFrame):
            found[name] = {"columns": list(member.columns)}
        else:
            found[name] = {"parameters": parameters(member)} if inspect.ismethod(member) else {}
    return found


def labelled_cache(model):
    questions = [ml.Question(f"What is {i}?", [f"gold{i % 20}"], "ab"[i % 2]) for i in range(60)]
    return ml.capture(model, questions, prompt=ml.Prompt(), max_new_tokens=2).relabel(np.arange(60) % 3 == 0)


def objects(model, cache):
    calibration, test = cache.split()
    abstainer, pairs = ml.fit_abstainer(calibration, "answer_probe"), ml.make_pairs(cache, n=6)
    made = {
        "cache": cache,
        "question": cache.questions[0],
        "prompt": cache.prompt,
        "pairs": pairs,
        "abstainer": abstainer,
        "evaluation": abstainer.evaluate(test),
        "entropy_test": ml.entropy_test(cache),
        "effect": ml.entropy_test(cache).effect,
        "head_locality": ml.head_locality(cache),
        "variance_sweep": ml.variance_sweep(cache),
        "probe_sweep": ml.probe_sweep(cache),
        "patch_sweep": ml.patch_sweep(model, pairs, alphas=[0, 1]),
        "steer_sweep": ml.steer_sweep(model, test, calibration.direction(1), 1, n_random=2),
        "show_attention": ml.show_attention(model, pairs[0]),
        "compare": ml.compare({"one": cache, "other": cache}),
    }
    described = {name: members(value) for name, value in made.items()}
    return described | {"answers": {"frame": {"columns": list(abstainer.answer(model, ["Who?"]).columns)}}}


def draws(model, cache):
    """What each seed chooses, and the numbers that follow from it."""

    def texts(questions):
        return " ".join(question.text.removeprefix("What is ") for question in questions)

    pairs = ml.make_pairs(cache, n=6, seed=3)
    patched = ml.patch_sweep(model, pairs, layers=[0, 1], alphas=[0.5], seed=3).frame
    steered = ml.steer_sweep(model, cache[:4], cache.direction(1), 1, [-1, 2], n_random=2, seed=3).frame
    return {
        "sample": [question.id for question in ml.load_questions("facts", limit=12, seed=3)],
        "split": texts(cache.split(0.3, seed=3)[0].questions),
        "balanced": texts(cache.balanced(5, seed=3).questions),
        "pairs": [texts([*pair, *pair.donors.values()]) for pair in pairs],
        "patched": patched.entropy.round(5).tolist(),
        "steered": steered.entropy.round(5).tolist(),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        model = ml.load_model(zoo.save("qwen2", folder))
        cache = labelled_cache(model)
        parts = {"names": ml.__all__, "functions": functions(), "commands": commands()}
        parts |= {"objects": objects(model, cache), "draws": draws(model, cache)}
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(part)}" for name, part in parts.items()) + "\n}")
