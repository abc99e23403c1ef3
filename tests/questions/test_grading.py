import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metalocus.errors import InputError
from metalocus.questions.grading import contains_alias, exact_match, normalize
from metalocus.questions.question import MAX_TEXT_LENGTH, Question

quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)
texts = st.text(st.characters(codec="utf-8"), max_size=20).filter(str.strip)

RIGHT = [
    ("Paris", "It is Paris."),
    ("The Beatles", "beatles"),
    ("Bogotá", "BOGOTA"),
    ("Lodz", "Łódź"),
    ("St. John's", "St John’s"),
    ("Port-au-Prince", "**Port au Prince**"),
    ("1000", "1,000 years"),
    ("1969.0", "in 1969"),
    ("US", "the US army"),
    ("In", "The symbol is In."),
    ("K", "K is its symbol"),
    ("A", "It is A."),
    ("no", "No, it is not"),
    ("Vitamin A", "a lack of vitamin A in food"),
    ("The Who", "It was The Who in 1965"),
    ("The The", "the band The The"),
    ("?", " ? "),
    ("C++", "It is C++."),
    ("東京", "東京。"),
]
WRONG = [
    ("US", "Russia"),
    ("US", "Please tell us."),
    ("1", "1914"),
    ("1", "1,000"),
    ("3", "3.5"),
    ("Niger", "Nigeria"),
    ("In", "In the table it is Id"),
    ("In", "It is written in Latin as Id"),
    ("He", "He is called Hl"),
    ("No", "No idea"),
    ("I", "Sorry, I don't know"),
    ("S", "It's Su"),
    ("S", "The U.S. writes Su"),
    ("A", "A dog"),
    ("A", "The"),
    ("Vitamin A", "Vitamin C"),
    ("The Who", "The man who sang"),
    ("The The", "The Cure"),
    ("?", "Paris?"),
    ("?", ""),
    ("C", "C++"),
    ("C#", "C"),
    ("Paris", ""),
]


@pytest.mark.parametrize(("alias", "answer"), RIGHT)
def test_right_answers_pass(alias, answer):
    assert contains_alias(Question("Name one", alias), answer) is True


@pytest.mark.parametrize(("alias", "answer"), WRONG)
def test_wrong_answers_fail(alias, answer):
    question = Question("Name one", alias)
    assert contains_alias(question, answer) is False
    assert exact_match(question, answer) is False


def test_an_alias_from_the_question_counts_only_as_the_whole_answer():
    question = Question("What is the capital of Mexico?", ["Mexico City", "Mexico"])
    assert not contains_alias(question, "The capital of Mexico is Lima")
    assert contains_alias(question, "The capital of Mexico is Mexico City")
    assert contains_alias(question, "Mexico.")


def test_exact_match_needs_the_whole_answer():
    question = Question("Which river?", "The Nile")
    assert exact_match(question, "nile.")
    assert not exact_match(question, "It is the Nile")


def test_without_a_gold_answer_there_is_no_grade():
    assert contains_alias(Question("Why?"), "So") is None
    assert exact_match(Question("Why?", ["", " "]), "") is None


def test_normalize_drops_case_accents_punctuation_and_articles():
    assert normalize(" The  Café, of an Émigré! ") == "cafe of emigre"


@quick
@given(texts, texts)
def test_every_alias_is_right_against_itself(text, alias):
    question = Question(text, alias)
    assert contains_alias(question, alias)
    assert exact_match(question, alias)


@quick
@given(st.text("bcdxyz", min_size=3, max_size=8), st.sampled_from(["{}.", "It is {}, I think", "({})", "the {}"]))
def test_only_whole_words_match(word, frame):
    question = Question("Name one", word)
    assert contains_alias(question, frame.format(word.upper()))
    assert not contains_alias(question, frame.format(word + "q"))


def test_a_question_is_hashable_and_coerces_its_answers():
    assert Question("Q?", "one") == Question("Q?", ["one"])
    assert Question("Q?", [1969], id=7) == Question("Q?", "1969", id="7")
    assert hash(Question("Q?", extra={"tags": ["x"]})) == hash(Question("Q?"))


@pytest.mark.parametrize("text", [" ", None, 3, "\ud800", "x" * (MAX_TEXT_LENGTH + 1)], ids=range(5))
def test_an_unusable_question_is_refused(text):
    with pytest.raises(InputError):
        Question(text)
