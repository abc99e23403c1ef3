"""Caches made without a model, with effects planted where a test wants them."""

import numpy as np
import pyarrow as pa
import torch

import metalocus as ml
from metalocus.cache.manifest import Manifest
from metalocus.cache.rows import Rows
from metalocus.cache.shard import SCHEMA, Shard
from metalocus.questions.keys import key_of
from metalocus.sites import residual_sites


def manifest(n_layers=6, n_heads=4, d_model=16):
    sizes = {"sites": residual_sites(n_layers), "n_layers": n_layers, "n_heads": n_heads, "d_model": d_model}
    made = {"dtype": "float32", "prompt": ml.Prompt(), "chat": False, "rendering": "", "max_new_tokens": 4}
    rest = {"stop_ids": [], "user_hooks": [], "device": "cpu", "revision": None, "versions": {}}
    return Manifest(model="synthetic", fingerprint="0" * 32, **sizes, **made, **rest)


def shard(made, texts, known, rng, *, entropy=None, lengths=None, edit=None):
    """`edit(tensors)` may change the residuals and attention before their summaries are taken."""
    n = len(texts)
    entropy = np.abs(rng.normal(2, 0.5, n)) if entropy is None else entropy
    tensors = {
        f"{position}/{site}": rng.standard_normal((n, made.d_model), dtype=np.float32)
        for position in ("prompt", "answer")
        for site in made.sites
    }
    tensors[f"prompt/{made.sites[0]}"][:] = np.arange(made.d_model)
    heads = np.linspace(0.2, 0.8, made.n_layers * made.n_heads).reshape(made.n_layers, made.n_heads)
    tensors["attention/locality"] = heads + 0.01 * rng.standard_normal((n, *heads.shape))
    if edit:
        edit(tensors)
    tensors["attention/own_locality"] = tensors["attention/sink"] = tensors["attention/locality"]
    prompt = [tensors[f"prompt/{site}"] for site in made.sites]
    tensors["summary/variance"] = np.stack([state.var(-1, ddof=1) for state in prompt], axis=1)
    tensors["summary/norm"] = np.stack([np.linalg.norm(state, axis=-1) for state in prompt], axis=1)
    tensors["summary/top_share"] = np.full((n, len(prompt)), 0.5)
    columns = {
        "key": list(map(key_of, texts)),
        "prompt_ids": [[1]] * n,
        "prompt_tokens": np.full(n, 9) if lengths is None else lengths,
        "shared_tokens": [0] * n,
        "entropy": entropy,
        "varentropy": rng.random(n),
        "first_token": [str(token) for token in rng.integers(50, size=n)],
        "top_ids": [[1, 2]] * n,
        "top_logprob": (-1 - rng.random((n, 2))).tolist(),
        "answer": [f"gold{text.split()[-1]}" if right else "wrong" for text, right in zip(texts, known, strict=True)],
        "stop": ["end_of_turn"] * n,
        "answer_tokens": [1] * n,
        "token_ids": [[1, 0]] * n,
        "token_logprob": (-rng.random((n, 2))).tolist(),
        "token_entropy": rng.random((n, 2)).tolist(),
    }
    return Shard(
        pa.table(columns, schema=SCHEMA), {k: torch.tensor(v, dtype=torch.float32) for k, v in tensors.items()}
    )


def cache(known, *, seed=0, categories=None, start=0, made=None, **planted):
    made, numbers = made or manifest(), range(start, start + len(known))
    categories = [None] * len(known) if categories is None else categories
    questions = [ml.Question(f"Question {i}", [f"gold{i}"], c) for i, c in zip(numbers, categories, strict=True)]
    part = shard(made, [q.text for q in questions], known, np.random.default_rng(seed), **planted)
    return ml.Cache(Rows(made, [part]), questions)


def labels(n, share=0.5, seed=0):
    return np.random.default_rng([seed, 99]).random(n) < share
