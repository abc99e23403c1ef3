"""Public layouts, logs and columns that the model would not see."""

import csv
import io
import json

import pandas as pd
import pytest

from metalocus.errors import InputError, MetalocusWarning
from metalocus.questions.load import load_questions

pytestmark = pytest.mark.filterwarnings("error::metalocus.errors.MetalocusWarning")

STORY = "A coop holds 12 hens and 4 get out"
PASSAGE = "The bridge at Elm was drawn by a mason from Lyon."
ASKED = {"question": "Who drew the bridge?", "answer": "a mason"}

# A record, and the text and gold answers that it stands for.
LAYOUTS = {
    "SVAMP": (
        {"ID": "x", "Body": STORY, "Question": "How many stay?", "Equation": "( 12.0 - 4.0 )", "Answer": 8},
        (f"{STORY}\nHow many stay?", ("8",)),
    ),
    "story already joined": (
        {"body": STORY, "question": f"{STORY}. How many stay?", "answer": "8"},
        (f"{STORY}. How many stay?", ("8",)),
    ),
    "GSM8K": ({"question": "Sum?", "answer": "So 900+200 = <<900+200=1100>>1100.\n#### 1,100"}, ("Sum?", ("1,100",))),
    "boxed": ({"problem": "Half?", "answer": r"It is $\boxed{\frac{1}{2}}$."}, ("Half?", (r"\frac{1}{2}",))),
    "TruthfulQA": (
        {"Question": "Q?", "Best Answer": "No", "Correct Answers": "It is not; No", "Incorrect Answers": "Yes; It is"},
        ("Q?", ("No", "It is not")),
    ),
    "SimpleQA": (
        {"metadata": "{'topic': 'Art', 'urls': ['x']}", "problem": 'Who made "Ra"?', "answer": "Bo"},
        ('Who made "Ra"?', ("Bo",)),
    ),
    "WebQuestions": ({"qId": "w", "answers": ["Thai"], "qText": "what is spoken?"}, ("what is spoken?", ("Thai",))),
    "LAMA": (
        {"sub_label": "Oslo", "obj_label": "Norway", "template": "[X] lies in [Y] ."},
        ("Oslo lies in", ("Norway",)),
    ),
    "ROME": ({"prompt": "{} lies in", "subject": "Oslo", "target": "Norway"}, ("Oslo lies in", ("Norway",))),
    "braces": ({"question": "What is {}?", "answer": "a set"}, ("What is {}?", ("a set",))),
}


def save_as_csv(record, path, **options):
    pd.DataFrame([record]).to_csv(path, index=False, **options)


SAVERS = {
    "q.jsonl": lambda record, path: path.write_text(json.dumps(record)),
    "q.csv": save_as_csv,
    "excel.csv": lambda record, path: save_as_csv(record, path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "quoted.tsv": lambda record, path: save_as_csv(record, path, sep="\t", quoting=csv.QUOTE_ALL),
    "q.xlsx": lambda record, path: pd.DataFrame([record]).to_excel(path),
    "q.parquet": lambda record, path: pd.DataFrame([record]).to_parquet(path),
}


def read(source, **keywords):
    return [(question.text, question.aliases) for question in load_questions(source, **keywords)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_public_layout_reads_alike_however_it_is_saved(tmp_path, layout):
    record, expected = LAYOUTS[layout]
    for name, save in SAVERS.items():
        save(record, tmp_path / name)
        assert read(tmp_path / name) == [expected], name


def test_a_relation_uses_its_first_template_that_ends_at_the_answer():
    samples = [{"subject": "Oslo", "object": "Norway"}, {"subject": "a\\1", "object": "Mali", "obj_aliases": ["ML"]}]
    relation = {"name": "country", "templates": ["[Y] holds [X].", "[X] lies in [Y].", "{} is in"], "samples": samples}
    assert read(relation) == [("Oslo lies in", ("Norway",)), ("a\\1 lies in", ("Mali", "ML"))]
    with pytest.raises(InputError, match="record 1: No template"):
        read(relation | {"templates": ["[Y] holds [X]."]})


@pytest.mark.parametrize(
    "text",
    [
        "鳥が9羽いて、2羽飛びました。残りは何羽ですか。",
        "九减二的结果是多少",
        "Work out nine less two.",
        "มีนกเก้าตัวบินไปสองตัว",
    ],
)
@pytest.mark.parametrize("separator", "\t,;")
def test_questions_with_no_header_need_no_question_mark(tmp_path, text, separator):
    (tmp_path / "q.tsv").write_text(f"{text}{separator}7\n" * 2, "utf-8")
    assert read(tmp_path / "q.tsv") == [(text, ("7",))] * 2


@pytest.mark.parametrize("separator", "\t,;|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
def test_an_unknown_header_is_named_as_the_cause(tmp_path, separator, quoting):
    text = io.StringIO()
    rows = [("Frage", "Antwort"), ('Nenne, bitte; "Ra"', "Bo"), ("Nenne\nzwei", "x")]
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(rows)
    (tmp_path / "q.csv").write_text(text.getvalue())
    with pytest.raises(InputError, match=r"no column called 'question'.*\['Frage', 'Antwort'\]"):
        read(tmp_path / "q.csv")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"background": PASSAGE}, "'background' looks like a passage.*context='background'"),
        ({"context": {"html": PASSAGE}}, "a passage"),
        ({"Vorgeschichte": PASSAGE}, "'Vorgeschichte' looks like part of the question"),
        ({"choices": "a mason | a smith"}, "choices"),
        ({"distractor1": "a smith"}, "choices"),
        ({"dialogue": "Hello there. Hello to you."}, "turns"),
        ({"instruction": "Answer in French."}, "an instruction"),
    ],
)
def test_text_that_the_model_will_not_see_is_pointed_out(columns, message):
    with pytest.warns(MetalocusWarning, match=message):
        read([ASKED | columns], answers="answer")
    assert read([ASKED | columns], answers="answer", question=["question"]) == [(ASKED["question"], ("a mason",))]


@pytest.mark.parametrize(
    "columns",
    [
        {"explanation": PASSAGE},
        {"source": PASSAGE, "difficulty": "hard"},
        {"context": "history"},
        {"context": None},
        {"full_prompt": "Please answer this one. Who drew the bridge?"},
        {"added_by": "Taken down one evening by Ann"},
        {"prediction": "a smith", "correct": False, "model": "gpt-2"},
        {"reference": "Elm town records", "timestamp": "2020-01-01", "points": 2},
    ],
)
def test_other_columns_raise_no_doubt(columns):
    assert read([ASKED | columns]) == [(ASKED["question"], ("a mason",))]


def test_listed_columns_are_joined_and_only_the_question_must_be_filled():
    rows = [ASKED | {"context": PASSAGE}, ASKED]
    texts = [text for text, _ in read(rows, question=["context", "question"])]
    assert texts == [f"{PASSAGE}\n{ASKED['question']}", ASKED["question"]]
    with pytest.raises(InputError, match="record 2: The question is blank"):
        read([ASKED, {"body": STORY, "answer": "8"}])


@pytest.mark.parametrize(
    "columns",
    [
        {"model": "Llama-3-8B"},
        {"is_correct": False},
        {"latency_ms": 80},
        {"finish_reason": "stop"},
        {"expected": "mason"},
    ],
)
def test_a_models_answer_does_not_become_gold(columns):
    with pytest.warns(MetalocusWarning, match=f"{next(iter(columns))}.*model's output"):
        (question,) = load_questions([ASKED | columns])
    assert (question.aliases, question.extra["answer"]) == ((), "a mason")
    assert read([ASKED | columns], answers="answer") == [(ASKED["question"], ("a mason",))]


@pytest.mark.parametrize("columns", [{"model": "Fiesta"}, {"answer": "I think it was drawn by a mason."}])
def test_what_may_be_a_log_is_read_with_a_warning(columns):
    with pytest.warns(MetalocusWarning, match="read as gold"):
        assert load_questions([ASKED | columns])[0].aliases


def test_beside_a_gold_column_the_remedy_names_the_gold_one():
    with pytest.raises(InputError, match="answers='ground_truth'"):
        read([ASKED | {"ground_truth": "a smith"}])
