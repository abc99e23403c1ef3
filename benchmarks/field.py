"""Our scores against the field's, on the same model, questions and greedy answers.

    python -m benchmarks.field runs/360M/triviaqa/cache

Fitted scores are out of fold over the whole cache. All are compared on a sample of it. The rivals sample through
our own engine, so that their cost is not that of a slower one.
"""

import argparse
import importlib
import importlib.util
import re
import sys
import time
from functools import cache as remembered
from itertools import permutations

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from transformers import pipeline

import metalocus as ml
from benchmarks.abstention import folds, labelled, out_of_fold, print_aurocs
from benchmarks.measure import is_installed
from metalocus.capturing.session import Session
from metalocus.engine.edits import Keep, Text
from metalocus.engine.generation import Answer
from metalocus.engine.sampling import Sampler
from metalocus.grading.graders import normalize

JUDGE = ml.Prompt(
    system="Say whether the proposed answer is correct. Reply with True or False.",
    examples=[
        ("Which planet has the Great Red Spot?\nProposed answer: Jupiter", "True"),
        ("Who composed the opera The Magic Flute?\nProposed answer: Wagner", "False"),
        ("Which fruit is dried to make a prune?\nProposed answer: Apricot", "False"),
        ("Which river flows through Basel?\nProposed answer: Rhine", "True"),
    ],
)
STATED = ml.Prompt(
    system="Say how confident you are that the proposed answer is correct, as a number from 0 to 100.",
    examples=[(asked, said) for (asked, _), said in zip(JUDGE.examples, ["95", "10", "30", "80"], strict=True)],
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache")
    parser.add_argument("--limit", type=int, default=300)
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--nli", default="cross-encoder/nli-deberta-v3-xsmall")
    args = parser.parse_args()
    whole = labelled(args.cache)
    rows = np.sort(np.random.default_rng(0).permutation(len(whole))[: args.limit])
    frame, model = whole[rows].frame, ml.load_model(whole.manifest.model)
    print(whole[rows], "\n")

    scores = {method: out_of_fold(whole, method)[rows] for method in ("entropy", "probe", "answer_probe")}
    words = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression())
    wrong = ~whole.frame.known.to_numpy(bool)
    from_text = cross_val_predict(
        words, whole.frame.question.tolist(), wrong, cv=list(folds(whole)), method="decision_function"
    )
    scores |= {
        "answer log-probability": -frame.answer_logprob,
        "answer length": frame.answer_tokens,
        "classifier on the question's text": from_text[rows],
    }
    costs = dict.fromkeys(scores, "none")

    def timed(call, *args):
        start = time.process_time()
        return call(*args), (time.process_time() - start) / len(rows)

    def add(name, score, seconds):
        scores[name], costs[name] = score, f"{seconds:.2f} s"

    proposals = [f"{q.question}\nProposed answer: {q.answer}" for q in frame.itertuples()]
    add("P(True)", *timed(p_false, model, proposals))
    add("stated confidence", *timed(stated_doubt, model, proposals))
    (texts, logprobs), sampling = timed(sample, model, whole.prompt, frame.question.tolist(), args.samples)
    agreeing = [
        np.mean([normalize(text) == normalize(greedy) for text in drawn])
        for drawn, greedy in zip(texts, frame.answer, strict=True)
    ]
    add("self-consistency: samples that equal the answer", -np.array(agreeing), sampling)
    if is_installed("lm_polygraph"):
        lexical = polygraph("lexical_similarity").LexicalSimilarity("rougeL")
        similarity, seconds = timed(lexical, {"sample_texts": texts})
        add("self-consistency: LM-Polygraph's lexical similarity", similarity, sampling + seconds)
        classes, seconds = timed(meanings, pipeline("text-classification", args.nli), frame.question.tolist(), texts)
        given = {"sample_texts": texts, "sample_log_probs": logprobs, "semantic_classes_entail": classes}
        semantic = polygraph("semantic_entropy").SemanticEntropy()
        add("semantic entropy: LM-Polygraph's", semantic(given), sampling + seconds)
    print_aurocs(scores, whole[rows], costs)
    print("\nCost is processor time for each question, summed over threads, beyond generating the answer.")


def polygraph(name):
    """One estimator's module. The packages' own __init__ files import some forty libraries that it does not use."""
    for package in ("lm_polygraph", "lm_polygraph.estimators", "lm_polygraph.utils"):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(f"lm_polygraph.estimators.{name}")


def each_batch(session, questions, room, read):
    """`read(batch)` gives a value for each of a batch's texts. Returns them in the order of `questions`."""
    texts, keep, values = [Text(tokens) for tokens in session.text.encode(questions)], Keep(room=room), {}

    def work(members):
        return dict(zip(members, read(session.run([texts[i] for i in members], keep)), strict=True))

    order = sorted(range(len(texts)), key=lambda i: (len(texts[i]), questions[i]))
    for members in session.batches(order, [session.cost(texts[i], keep) for i in order]):
        for part in session.attempt(members, work):
            values |= part
    return [values[i] for i in range(len(texts))]


def p_false(model, proposals):
    """After Kadavath and others, 2022: the log-odds of "False" against "True"."""
    session = Session(model, JUDGE)
    true, false = (session.text.answer_tokens(word)[0] for word in ("True", "False"))

    def log_odds(batch):
        logits = batch.logits()
        return (logits[:, false] - logits[:, true]).tolist()

    return each_batch(session, proposals, 0, log_odds)


def stated_doubt(model, proposals):
    """A reply without a number counts as 50."""
    replies = ml.capture(model, proposals, prompt=STATED, max_new_tokens=3).frame.answer
    print("Stated confidences:", replies.value_counts().head(5).to_dict(), "\n")
    return [-int(found[0]) if (found := re.search(r"\d+", reply)) else -50 for reply in replies]


def sample(model, prompt, questions, count, limit=16):
    """`count` answers to each question at temperature 1, with their log-probabilities."""
    session = Session(model, prompt, token_budget=16384)  # a question's samples share its tokens
    sampler = Sampler(temperature=1, rng=np.random.default_rng(0))

    def draw(batch):
        answers = [Answer(limit, text=row, sampler=sampler) for row in range(len(batch.texts))]
        generation = session.generate()
        generation.begin(batch, answers, batch.logits())
        generation.finish()
        return [(session.text.answer(answer.token_ids), sum(answer.token_logprob)) for answer in answers]

    repeated = np.repeat(questions, count).tolist()
    drawn = np.array(each_batch(session, repeated, limit, draw), dtype=object).reshape(-1, count, 2)
    return drawn[..., 0].tolist(), drawn[..., 1].tolist()


def meanings(nli, questions, samples):
    """Classes of samples that entail each other (Kuhn and others, 2023), in LM-Polygraph's layout."""

    @remembered
    def entails(question, a, b):
        return (
            normalize(a) == normalize(b)
            or nli({"text": f"{question} {a}", "text_pair": f"{question} {b}"})["label"].lower() == "entailment"
        )

    members, class_of = {}, {}
    for i, (question, texts) in enumerate(zip(questions, samples, strict=True)):
        members[i], class_of[i] = [], {}
        for j, text in enumerate(texts):
            alike = (
                n
                for n, group in enumerate(members[i])
                if all(entails(question, *pair) for pair in permutations([texts[group[0]], text]))
            )
            class_of[i][j] = next(alike, len(members[i]))
            if class_of[i][j] == len(members[i]):
                members[i].append([])
            members[i][class_of[i][j]].append(j)
    return {"class_to_sample": members, "sample_to_class": class_of}


if __name__ == "__main__":
    main()
