"""Tiny stand-ins for the models, caches and data that the scripts take. Each is a path."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf

import metalocus as ml
from metalocus.cli import app
from tests import zoo


def save_with_a_real_tokenizer(family, name, folder):
    tokenizer, config = tf.AutoTokenizer.from_pretrained(name), zoo.config(family)
    config.vocab_size, config.max_position_embeddings = len(tokenizer), 512
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    torch.manual_seed(0)
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return tmp_path_factory.mktemp("inputs")


@pytest.fixture(scope="session")
def gpt2(inputs):
    """Three random blocks under GPT-2's tokenizer."""
    return save_with_a_real_tokenizer("gpt2", "openai-community/gpt2", inputs / "gpt2")


@pytest.fixture(scope="session")
def chat_model(inputs):
    """Three random blocks under SmolLM2's tokenizer and chat template."""
    return save_with_a_real_tokenizer("llama", "HuggingFaceTB/SmolLM2-135M-Instruct", inputs / "chat")


def write_half_known(path, model, categories, each):
    """Built-in questions, of which `model` knows every second one, since its own answer is made the gold one."""
    built_in = ml.load_questions("facts")
    facts = [fact for name in categories for fact in [own for own in built_in if own.category == name][:each]]
    rows = [{"question": fact.text, "answers": fact.aliases, "category": fact.category} for fact in facts]
    for row, answer in zip(rows[::2], ml.capture(ml.load_model(model), facts[::2]).frame.answer, strict=True):
        row["answers"] = [answer]
    return write_lines(path, rows)


@pytest.fixture(scope="session")
def questions(inputs, chat_model):
    return write_half_known(inputs / "questions.jsonl", chat_model, ["capital"], 80)


@pytest.fixture(scope="session")
def three_kinds(inputs, chat_model):
    return write_half_known(inputs / "kinds.jsonl", chat_model, ["capital", "currency", "element symbol"], 30)


@pytest.fixture(scope="session")
def task_files(inputs, questions, three_kinds):
    """A folder with questions under the names of two tasks' files."""
    shutil.copy(questions, inputs / "arc-easy.jsonl")
    shutil.copy(three_kinds, inputs / "nq-open-dev.jsonl")
    return inputs


@pytest.fixture(scope="session")
def results(inputs):
    """A copy of the published results."""
    return shutil.copytree(Path(__file__).parents[2] / "data" / "results", inputs / "results")


@pytest.fixture(scope="session")
def run_folder(inputs, chat_model, three_kinds):
    flags = ["--model", chat_model, "--questions", three_kinds, "--pairs", 5, "--trace-pairs", 0]
    app(["run", *map(str, flags), "--out", str(inputs / "run")], standalone_mode=False)
    return inputs / "run"


@pytest.fixture(scope="session")
def cache(inputs, chat_model, questions):
    """Of `chat_model` on `questions`."""
    ml.capture(ml.load_model(chat_model), ml.load_questions(questions), path=inputs / "cache")
    return inputs / "cache"


@pytest.fixture(scope="session")
def other_cache(inputs, chat_model):
    """Of `chat_model` on questions of another kind, with labels that alternate."""
    sums = [ml.Question(f"Add {n} to {n * n}, and then double what you get.", known=n % 2 == 0) for n in range(40)]
    ml.capture(ml.load_model(chat_model), sums, path=inputs / "other")
    return inputs / "other"


@pytest.fixture(scope="session")
def judged_answers(inputs):
    """Substring is wrong about the last two answers, and the alias rules about the last."""
    verdicts = {"A doctor": True, "A plumber": False, "She was not a doctor.": False, "She was a physician.": True}
    about = {"set": "jobs", "question": "What was her job?", "gold": ["a doctor"]}
    return write_lines(inputs / "judged.jsonl", [about | {"answer": a, "right": r} for a, r in verdicts.items()])


@pytest.fixture(scope="session")
def factbench(inputs):
    """In Factbench's layout: 30 paragraphs of two sentences, every second one with a false claim."""
    rows = []
    for n in range(30):
        claims, is_true = [f"Town {n} lies on a river.", f"It has {n * n} bridges."], n % 2 == 0
        about = {"prompt": f"Describe town {n}.", "response": " ".join(claims), "response_label": is_true}
        rows.append(about | {"claims": claims, "claim_labels": [True, is_true]})
    return write_lines(inputs / "factbench.jsonl", rows)


@pytest.fixture(scope="session")
def xquad(inputs):
    """In SQuAD's layout: four passages of three sentences, each with a year as its answer."""
    paragraphs = []
    for year in map(str, range(1901, 1905)):
        passage = f"The mill stands by a lake. It was built in {year}. Nobody works there now."
        asked = {"question": "When was it built?", "answers": [{"text": year, "answer_start": passage.index(year)}]}
        paragraphs.append({"context": passage, "qas": [asked]})
    return write_lines(inputs / "xquad.json", [{"data": [{"title": "Old_mills", "paragraphs": paragraphs}]}])
