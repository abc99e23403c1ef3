"""The grader `"number"`: whether a worked answer arrives at the gold number or formula."""

from fractions import Fraction
from typing import NamedTuple

import regex

from metalocus.errors import InputError
from metalocus.grading.final import FinalAnswer
from metalocus.grading.formulas import are_equivalent
from metalocus.grading.spelling import (
    NUMERAL,
    fold,
    numbers_in_figures,
    value_of,
    with_english_separators,
    without_latex,
)
from metalocus.questions.question import Question

_PIECE = regex.compile(
    r"""(?x)
      (?P<latex> \$\$[^$]{1,500}\$\$ | \$(?!\s)[^$\n]{1,500}(?<!\s)\$(?!\d) | \\\(.{1,500}?\\\) | \\\[(?s:.){1,500}?\\\]
        | \\[a-zA-Z]+(?:\{[^{}]{0,80}\})?
        | [(\[](?=[^)\]]{1,60},)(?:\\[a-z]++|(?!\p{L}{3})[^()\[\]\n]){1,80}[)\]]  # a point or an interval
        | (?<=\d\ )or(?=\ \W?\d) | \bpi\b | sqrt | (?<=\d\ )(?:thousand|[mb]illion|percent)\b
        | (?<=\p{Sc}[\d.,]{1,20}\ ?)[mbt]n\b )
    | (?P<prose> \b\d++(?:st|nd|rd|th)\b | (?:\p{Latin}{2,}|[aAI](?=\ \p{L}{2}))(?:\^?[23]\b)?
        | [^\P{L}\p{Latin}\p{Greek}] | [.,;:!?](?=[\s*]|$) | \n | (?<=\d\ )\( | \*\*+(?!\d) | (?<!\d)\*\*+ )"""
)
_PLAIN_NUMBER = regex.compile(
    rf"""(?x) [^\w\\√(\[{{-]* (?P<sign>-)? \p{{Sc}}? \ ? (?P<numeral>{NUMERAL}) \ ?(?P<percent>%|percent|per\ cent)?
    (?:\ (?!or\b|and\b|pi\b)\p{{L}}{{2,}}(?:\^?\{{?[23]\}}?)?|[^\w\\√^!])*+"""
)
_ONLY_WORDS = regex.compile(r"(?=.*?(?:\p{L}{3}|\p{Lu}\p{Ll}))[\p{L} '.]+")  # but not x or xy
_MARKUP = regex.compile(r"\\[()\[\]]|(?<!\\)\$")
_LONGEST_FORMULA = 1000  # characters
_ROUNDING = Fraction(5, 100_000)


class _Amount(NamedTuple):
    value: Fraction
    is_percent: bool


def arrives_at_gold(question: Question, final: FinalAnswer) -> bool:
    """Whether the number or formula that the answer announces, or else its last one, equals a gold answer."""
    golds = [alias for alias in question.aliases if "\\" in alias or not _ONLY_WORDS.fullmatch(_plain(alias))]
    if not golds:
        raise InputError(f"The gold answer {question.aliases[0][:40]!r} is no number. Use grader='alias'.")
    return any(has_value_of(gold, final) for gold in golds)


def is_formula(text: str) -> bool:
    """Whether a text is mathematics alone: it has a digit or a LaTeX command, and no words."""
    text = without_latex(text)
    return bool(regex.search(r"\d|\\[a-z]", text)) and not regex.search(r"(?<![\\\p{L}])\p{L}{3}", text)


def has_value_of(gold: str, final: FinalAnswer) -> bool:
    """Plain numbers are compared here, and anything else by math-verify."""
    if final.found != "whole" and _bare(final.text.partition("\n")[0]) == _bare(gold):
        return True
    if not (given := _result(final)) or len(given) > _LONGEST_FORMULA:
        return False
    given = given if "=" in gold else _right_hand_side(given)
    ours, theirs = _amount(gold), _amount(with_english_separators(given))  # a gold answer of 1,2 is a list
    if ours and theirs:
        return _are_equal(ours, theirs)
    return _bare(gold) == _bare(given) or are_equivalent(_as_latex(gold), _as_latex(given))


def result_key(final: FinalAnswer) -> Fraction | str | None:
    """What is equal for answers with the same result: a plain number's value, or else the formula's text."""
    if not (result := _result(final)):
        return None
    amount = _amount(result := _right_hand_side(result))
    return amount.value if amount else _bare(result)


def _result(final: FinalAnswer) -> str | None:
    """What a box holds, or the first expression after an announcement, or else the last one that is not denied."""
    if final.found == "enclosed":
        return final.text
    for text in (fold(final.text), _plain(final.text)):  # number words count only where there are no figures
        found = _expressions(text)
        if found:
            return found[0 if final.found == "announced" else -1].strip()
    return None


def _expressions(text: str) -> list[str]:
    """The stretches of mathematics between the words and the punctuation, but for any that follows "not"."""
    found, start, word = [], 0, ""
    for piece in _PIECE.finditer(text + "\n"):
        if piece["prose"]:
            stretch = text[start : piece.start()]
            if word != "not" and regex.search(r"\d|\\[a-z]|\$.+\$", stretch):
                found.append(stretch)
            start, word = piece.end(), piece["prose"]
    return found


def _right_hand_side(formula: str) -> str:
    """12 of "5 + 7 = 12", but all of "x = 1, y = 2"."""
    return formula if formula.count("=") > 1 and ", " in formula else formula.rpartition("=")[2]


def _amount(text: str) -> _Amount | None:
    number = _PLAIN_NUMBER.fullmatch(_plain(text).strip())
    return _Amount(value_of((number["sign"] or "") + number["numeral"]), bool(number["percent"])) if number else None


def _are_equal(gold: _Amount, given: _Amount) -> bool:
    """25% is 25 and also 0.25."""
    if gold.is_percent != given.is_percent:
        percent, plain = (gold, given) if gold.is_percent else (given, gold)
        if percent.value / 100 == plain.value:
            return True
    return gold.value == given.value or _rounds_to(gold.value, given.value) or _rounds_to(given.value, gold.value)


def _rounds_to(exact: Fraction, decimal: Fraction) -> bool:
    """Whether a fraction that no decimal can write, such as 1/3, has been rounded to five figures or more."""
    is_rounding = any(round(exact, places) == decimal for places in range(1, 20))
    return is_rounding and 10**60 % exact.denominator != 0 and abs(exact - decimal) <= _ROUNDING * abs(exact)


def _plain(text: str) -> str:
    return numbers_in_figures(without_latex(fold(text)))


def _bare(text: str) -> str:
    return "".join(_MARKUP.sub("", text).split()).rstrip(".")


def _as_latex(text: str) -> str:
    text = regex.sub(r"(?<=\d)(?:,?\\[,!] ?|\{,\})(?=\d{3})", "", _MARKUP.sub(" ", fold(text))).strip().rstrip(".")
    text = regex.sub(r"(?:√|(?<!\\)sqrt) ?(?|\(([^()]*)\)|(\w+))", r"\\sqrt{\1}", text)
    text = regex.sub(r"\^(-?\d+)", r"^{\1}", text)
    return regex.sub(r"π|(?<![\\a-z])pi\b", r"\\pi ", text).replace("×", r"\times ")
