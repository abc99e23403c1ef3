"""`metalocus serve` beside other servers, and the guard's own cost. llama.cpp's `llama-server` must be on PATH.

    python -m benchmarks.serving runs/360M/facts/cache

Every server gets the same weights in float32, the same prompt and the same limit of tokens. Ours withholds nothing
here, so that all of them write every answer.
"""

import argparse
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import torch
from scipy import stats

import metalocus as ml
from metalocus.abstain.live import Request
from metalocus.capturing.session import Session
from metalocus.engine.edits import Keep, Text

REQUESTS = {1: 16, 8: 96, 32: 128}  # by the number of clients
SERVERS = ("metalocus", "llama.cpp", "transformers", "transformers-batching")
ROUNDS, TOGETHER = 20, 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache")
    parser.add_argument("--servers", nargs="*", default=SERVERS, choices=SERVERS)
    parser.add_argument("--clients", nargs="+", type=int, default=list(REQUESTS), choices=list(REQUESTS))
    parser.add_argument("--guard", nargs="*", default=["probe", "answer_probe"], help="methods whose cost to measure")
    args = parser.parse_args()
    calibration, asked = ml.Cache.open(args.cache).split(0.5)
    asked = asked[np.random.default_rng(0).permutation(len(asked))]
    print("| Server | Clients | Requests a second | Median | 95th percentile | Same answers |\n" + "|---" * 6 + "|")
    for server in args.servers:
        with tempfile.TemporaryDirectory() as folder, running(server, calibration, Path(folder)) as http:
            load(server, http, asked, args.clients)
    if args.guard:
        guard_cost(calibration, asked, args.guard)


def answers_all(calibration, method):
    return replace(ml.fit_abstainer(calibration, method, coverage=1), threshold=1e9)


def command(server, calibration, folder):
    name = calibration.manifest.model
    if server == "metalocus":
        answers_all(calibration, "answer_probe").save(folder / "guard")
        return [sys.executable, "-m", "metalocus", "serve", folder / "guard"]
    if server == "llama.cpp":
        from benchmarks.as_gguf import write_gguf

        write_gguf(name, folder / "model.gguf")
        slots = ["--parallel", max(REQUESTS), "--ctx-size", 256 * max(REQUESTS)]
        return ["llama-server", "--model", folder / "model.gguf", "--threads", torch.get_num_threads(), *slots]
    batching = ["--continuous-batching", "--cb-num-blocks", 512, "--cb-block-size", 32, "--cb-max-batch-tokens", 512]
    flags = ["--dtype", "float32", "--device", "cpu", *(batching if server.endswith("batching") else [])]
    return [Path(sys.executable).with_name("transformers"), "serve", name, *flags]


@contextmanager
def running(server, calibration, folder):
    words = command(server, calibration, folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(map(str, [*words, "--host", "127.0.0.1", "--port", port]), stdout=log, stderr=log)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as http:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get("/health").is_success:
                        break
                time.sleep(0.5)
            else:
                raise SystemExit((folder / "log").read_text())
            yield http
    finally:
        process.kill()
        process.wait()


def load(server, http, asked, client_counts):
    """Each client sends its next question when it has an answer. No question is sent twice."""
    prompt, made, rows = asked.prompt, asked.manifest, list(asked.frame.itertuples())
    opening = [{"role": "system", "content": prompt.system}]
    for question, answer in prompt.examples:
        opening += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    def ask(row):
        messages = [*([] if server == "metalocus" else opening), {"role": "user", "content": row.question}]
        body = {"model": made.model, "messages": messages, "temperature": 0, "max_tokens": made.max_new_tokens}
        start = time.perf_counter()
        reply = http.post("/v1/chat/completions", json=body).raise_for_status().json()
        return time.perf_counter() - start, reply["choices"][0]["message"]["content"].strip() == row.answer

    for clients in client_counts:
        with ThreadPoolExecutor(clients) as pool:
            n_warming = clients if server == "llama.cpp" else 1  # each of its slots keeps its own copy of the prefix
            list(pool.map(ask, rows[10 * clients - n_warming : 10 * clients]))
            start = time.perf_counter()
            seconds, same = zip(*pool.map(ask, rows[10 * clients :][: REQUESTS[clients]]), strict=True)
            rate = len(seconds) / (time.perf_counter() - start)
        median, slow = np.quantile(seconds, [0.5, 0.95])
        print(
            f"| {server} | {clients} | {rate:.2f} | {median:.2f} s | {slow:.2f} s | {sum(same)} of {len(same)} |",
            flush=True,
        )


def guard_cost(calibration, asked, methods):
    """Eight questions at a time, with the guard and its drift alarm and without."""
    made = calibration.manifest
    session, limit = Session(ml.load_model(made.model), made.prompt), made.max_new_tokens

    def plain(questions):
        generation = session.generate()
        answers = generation.add(session.run(list(map(Text, session.text.encode(questions))), Keep(room=limit)), limit)
        while any(answer.is_running for answer in answers):
            yield
            generation.advance()

    def guarded(live, questions):
        requests = [Request(job, limit) for job in live.jobs(questions).values()]
        live.reset()
        live.add(requests)
        while any(request.reply is None for request in requests):
            yield
            live.step()

    ways = {"plain": plain, "plain again": plain}  # the second shows the method's own noise
    for method in methods:
        abstainer = answers_all(calibration, method)
        ways[method] = partial(guarded, abstainer.live(session, made, abstainer.drift()))
    rng, starts = np.random.default_rng(0), range(0, (1 + ROUNDS) * TOGETHER, TOGETHER)
    with session.backend.evaluating():
        rounds = [
            in_turns({name: way(asked.questions[start : start + TOGETHER]) for name, way in ways.items()}, rng)
            for start in starts
        ][1:]  # the first warms up
    for name in list(ways)[1:]:
        extra = np.array([seconds[name] / seconds["plain"] - 1 for seconds in rounds])
        low, high = stats.ttest_1samp(extra, 0).confidence_interval()
        print(f"{name} costs {extra.mean():+.1%} [{low:+.1%}, {high:+.1%}] over {ROUNDS} rounds")


def in_turns(runs, rng):
    """Each run's seconds. They take turns at every token, in a random order, so that a slow spell hits all."""
    seconds, unfinished = dict.fromkeys(runs, 0.0), list(runs)
    while unfinished:
        for name in rng.permutation(unfinished).tolist():
            began = time.perf_counter()
            try:
                next(runs[name])
            except StopIteration:
                unfinished.remove(name)
            seconds[name] += time.perf_counter() - began
    return seconds


if __name__ == "__main__":
    main()
