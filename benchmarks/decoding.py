"""What a decoded token costs beside transformers' `generate`, on a model too narrow for arithmetic to count.

    python -m benchmarks.decoding

That leaves the time of Python and of launching operations, which is what bounds a GPU. A token's cost is the difference
between a long answer and a short one, so that setting up and the prompt cancel.
"""

import argparse
import time

import torch
import transformers as tf
from torch.utils._python_dispatch import TorchDispatchMode

import metalocus as ml
from benchmarks.measure import require
from metalocus.capturing.session import Session
from metalocus.engine.edits import Keep, Text
from tests import zoo

SHORT, LONG, N_LAYERS = 8, 40, 28
SHAPE = {"hidden_size": 56, "intermediate_size": 64, "vocab_size": 384}
HEADS = {"num_attention_heads": 14, "num_key_value_heads": 2}


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        self.count += 1
        return operation(*args, **kwargs or {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    plain = tf.AutoModelForCausalLM.from_config(tf.Qwen2Config(num_hidden_layers=N_LAYERS, **SHAPE, **HEADS)).eval()
    plain.lm_head.weight.data[:4] = 0  # so that no answer ends early
    plain.to("cuda" if torch.cuda.is_available() else "cpu")
    model = ml.load_model(plain, tokenizer=zoo.tokenizer(zoo.CHATML))
    print("| Rows | Work | A token | Times `generate`'s | Operations |\n|---|---|---|---|---|")
    for n_rows in args.rows:
        costs = per_token(ways_to_answer(model, plain, n_rows), args.repeats)
        for way, (seconds, operations) in costs.items():
            ratio = seconds / costs["transformers' `generate`"][0]
            print(f"| {n_rows} | {way} | {1000 * seconds:.1f} ms | {ratio:.2f} | {operations:,.0f} |", flush=True)


def ways_to_answer(model, plain, n_rows):
    """Each takes a number of new tokens, and gives the answers' token ids."""
    questions, prompt = [f"Who is {number:03}?" for number in range(n_rows)], ml.Prompt(chat=True)
    tokens = torch.cat([ml.to_tokens(model, question, prompt) for question in questions])

    def generate(length):
        whole = plain.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=length, do_sample=False)
        return whole[:, tokens.shape[1] :].tolist()

    def capture(length):
        cache = ml.capture(model, questions, prompt=prompt, max_new_tokens=length)
        return [ids.tolist() for ids in cache.column("token_ids")]

    def answer(length):
        with Session(model, prompt) as session:
            generation = session.generate()
            answers = generation.add(session.run(list(map(Text, tokens.cpu().numpy())), Keep(room=length)), length)
            generation.finish()
        return [own.token_ids for own in answers]

    return {"transformers' `generate`": generate, "`capture`, with locality": capture, "answers alone": answer}


def per_token(ways, repeats):
    """The least processor time of several turns, and the number of operations."""
    answers = [way(LONG) for way in ways.values()]
    require(all(own == answers[0] for own in answers), "the answers differ")
    seconds = {(name, length): [] for name in ways for length in (SHORT, LONG)}
    for _ in range(repeats):
        for (name, length), times in seconds.items():
            start = time.process_time()
            ways[name](length)
            times.append(time.process_time() - start)
    costs = {}
    for name, way in ways.items():
        with Operations() as short:
            way(SHORT)
        with Operations() as long:
            way(LONG)
        extra_seconds = min(seconds[name, LONG]) - min(seconds[name, SHORT])
        costs[name] = extra_seconds / (LONG - SHORT), (long.count - short.count) / (LONG - SHORT)
    return costs


if __name__ == "__main__":
    main()
