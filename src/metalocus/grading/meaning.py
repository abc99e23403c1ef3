"""The grader `"meaning"`: an entailment model reads the answers in which `"alias"` finds no gold answer.

The model compares statements of the form "Question: … Answer: …".
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from metalocus.grading.alias import asking_sentence, stance_on_gold
from metalocus.grading.final import final_answer
from metalocus.grading.stance import FILLERS
from metalocus.grading.words import Word, Words, words_of
from metalocus.questions.question import Question

if TYPE_CHECKING:
    from metalocus.grading.entailment import EntailmentModel

DEFAULT_MODEL = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
_LIKELY = 0.5  # the probability from which one statement entails another, or contradicts it
_SHORT_ANSWER = 10  # words
_RESEMBLES = 1 / 3  # the share of an alias's letter triples that an answer must have


class _Case(NamedTuple):
    """An answer that the model must compare with one gold answer."""

    question: Question
    answer: str
    gold: str
    may_be_part_of_gold: bool


def entailment_model_of(grader: object) -> str | None:
    """The name of the model that the grader `"meaning"` or `"meaning:NAME"` asks. Any other grader has none."""
    if grader == "meaning":
        return DEFAULT_MODEL
    is_named = isinstance(grader, str) and grader.startswith("meaning:")
    return (str(grader).removeprefix("meaning:") or None) if is_named else None


def mean_gold(questions: Sequence[Question], answers: Sequence[str], model_name: str) -> list[bool]:
    """Whether each answer, which `"alias"` has rejected, gives a gold answer in other words.

    It does if any piece of it entails the gold answer. A short one that shares a word with the gold answer also does
    if the gold answer entails it, as "Jesus Christ" entails "Jesus".
    """
    cases = list(map(_case, questions, answers))
    if not (distinct := list(dict.fromkeys(filter(None, cases)))):
        return [False] * len(cases)
    model = _loaded(model_name)
    forward = {
        case: [
            (_statement(model, case.question, piece), _statement(model, case.question, case.gold))
            for piece in model.pieces(case.answer, model.most_tokens // 2)
        ]
        for case in distinct
    }
    chances = model.chances(pair for pairs in forward.values() for pair in pairs)
    right = {case for case in distinct if any(chances[pair].entails >= _LIKELY for pair in forward[case])}
    backward = {
        case: (gold, answer)
        for case, ((answer, gold), *_) in forward.items()
        if case.may_be_part_of_gold and case not in right and chances[answer, gold].contradicts < _LIKELY
    }
    chances = model.chances(backward.values())
    right |= {case for case, pair in backward.items() if chances[pair].entails >= _LIKELY}
    return [case in right for case in cases]


def mean_the_same(trials: Sequence[tuple[Question, str, str]], model_name: str) -> list[bool]:
    """Whether each question's two answers entail each other. Of a long answer, the first piece is read."""
    model = _loaded(model_name)

    def statement(question: Question, answer: str) -> str | None:
        if (final := final_answer(question, answer)) is None or not final.text:
            return None
        return _statement(model, question, model.pieces(final.text, model.most_tokens // 4)[0])

    pairs = [(statement(question, one), statement(question, other)) for question, one, other in trials]
    forward = model.chances((one, other) for one, other in pairs if one and other)
    backward = model.chances((other, one) for (one, other), chance in forward.items() if chance.entails >= _LIKELY)
    mutual = {(one, other) for (other, one), chance in backward.items() if chance.entails >= _LIKELY}
    return [pair in mutual for pair in pairs]


def _loaded(name: str) -> "EntailmentModel":
    from metalocus.grading.entailment import entailment_model  # torch and transformers are slow to import

    return entailment_model(name)


def _statement(model: "EntailmentModel", question: Question, answer: str) -> str:
    return f"Question: {model.ending(question.text, model.most_tokens // 6)} Answer: {answer}"


def _case(question: Question, reply: str) -> _Case | None:
    """There is none where words decide: for a choice, a denial, a guess, a refusal, an echo or a bare wrong number."""
    final = final_answer(question, reply)
    if final is None or question.choices or stance_on_gold(question, final) is not None:
        return None
    answer, asked = Words(final.text), asking_sentence(question)
    said = _new_words(answer, asked)
    aliases = [alias for alias in question.aliases if _new_words(words_of(alias), asked)]
    if not said or not aliases:
        return None
    gold = _likeliest(aliases, final.text)
    meant = _new_words(words_of(gold), asked)
    if all(word.is_number for word in said + meant):
        return None
    shares_a_word = not {word.key[:5] for word in said}.isdisjoint(word.key[:5] for word in meant)
    return _Case(question, final.text, gold, shares_a_word and len(answer.all) <= _SHORT_ANSWER)


def _new_words(text: Words, asked: Words) -> list[Word]:
    """Those that say something, and are not the question's own."""
    return [word for word in text.all if word.key not in FILLERS and not asked.has(word)]


def _likeliest(aliases: Sequence[str], answer: str) -> str:
    """The alias that is spelled most like the answer or, if none resembles it, the first, which is the usual one."""

    def triples(text: str) -> set[str]:
        padded = f" {text.lower()} "
        return {padded[at : at + 3] for at in range(len(text))}

    own = triples(answer)
    shares = {alias: len(triples(alias) & own) / len(triples(alias)) for alias in aliases}
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] >= _RESEMBLES else aliases[0]
