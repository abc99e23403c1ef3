"""A text as words, and the places where it mentions a name."""

from collections import defaultdict
from functools import cached_property, lru_cache
from typing import NamedTuple

import regex

from metalocus.grading.spelling import (
    NUMERAL,
    dates_in_words,
    fold,
    numbers_in_figures,
    value_of,
    with_english_separators,
    without_latex,
)

_MAY_BE_PLURAL, _IES, _ES = map(regex.compile, (r"\p{L}{2,}[^s]s", "ies$", "(?<=[sxzoh])es$"))


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARTICLES = word_set("a an the")
SMALL_WORDS = ARTICLES | word_set("and of in on at to by from for with s")
# Words that a wrong answer may use in passing. As gold answers they are element symbols, acronyms and titles.
_EVERYDAY = word_set("am an and are as at be by do for he her if in is it me my no of on or re so the to up us we who")
_UNITS = {"$": "$", "dollar": "$", "€": "€", "euro": "€", "£": "£", "%": "%", "percent": "%", "per cent": "%"}
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{_UNSPACED}\p{{Katakana}}ー]]"
_WORD = regex.compile(
    rf"""(?V1x)
      {_LETTER}+[nN]'[tT]\b | \b[nN]/[aA]\b
    | (?:\p{{Lu}}\.\ ){{1,5}}\p{{Lu}}\. | \p{{Latin}}(?:\.\p{{Latin}}){{1,9}}(?!{_LETTER})  # initials
    | \d++(?:st|nd|rd|th|'?s)\b | 0\d\d++(?![.,]\d) | \d++(?::\d\d)++  # 21st, 1960s, 007 and 9:30 are not amounts
    | (?P<sign>(?<![\p{{Latin}}\d)%°-]|\d\ )-)? (?P<unit>[$€£])? (?P<numeral>{NUMERAL})
      (?:\ ?(?P<unit>[$€£%](?!\d)|(?i:dollar|euro|percent|per\ cent))s?(?![a-z]))?
    | {_LETTER}[{_LETTER}\d]*+ (?:[+\#]++(?!\w))?
    | (?<=\w\ ?)\+(?=\ ?\w) | \[(?=-?[\d.]++,) | (?<=,\ ?-?[\d.]{{1,9}})\]  # as in a+b and (2, 7]
    | [\p{{Katakana}}ー]++ | [{_UNSPACED}\p{{So}}&]
    """
)
_WITHOUT_MARKS = str.maketrans("", "", ".' ")  # of initials and contractions
_ENDS_CLAUSE = regex.compile(r"""["'”*\]}]{0,5} {0,5}(?:[.,;:!?()\n]|- |$)""")
_HANGUL = regex.compile(r"\p{Hangul}")
_KOREAN_WORD_END = regex.compile(r"\P{Hangul}|$|[입이였예은는가을를에의로와과도시라다요야]|으로")
_CONTEXT = 120  # characters on each side of a mention that the rules read


class Word(NamedTuple):
    """A word and its place in the text. `key` is its spelling in lower case, or a number's value."""

    key: str
    written: str
    start: int
    end: int
    is_number: bool = False
    unit: str = ""

    @property
    def forms(self) -> set[str]:
        """What it may be compared by: 75% is also 0.75, and a plural is also its singular."""
        if self.is_number:
            return {self.key, str(value_of(self.key) / 100)} if self.unit == "%" else {self.key}
        if not _MAY_BE_PLURAL.fullmatch(self.key):
            return {self.key}
        return {self.key, self.key[:-1], _IES.sub("y", self.key), _ES.sub("", self.key)}

    def matches(self, other: "Word") -> bool:
        if self.unit and other.unit:
            return (self.key, self.unit) == (other.key, other.unit)
        return not self.forms.isdisjoint(other.forms)


class Mention(NamedTuple):
    """Where a text names something, with the text on either side."""

    start: int
    end: int
    before: str
    after: str


class Words:
    """The words of a text, with numbers and dates by value. In a script without spaces, each character is a word."""

    def __init__(self, text: str, *, month_first: bool = False) -> None:
        text = numbers_in_figures(with_english_separators(without_latex(fold(text))))
        self.text = dates_in_words(text, month_first=month_first) if any(map(str.isdigit, text)) else text
        self.all = [_word(match) for match in _WORD.finditer(self.text)]

    @cached_property
    def name(self) -> list[Word]:
        """The words that matter in a name: all but the small ones, save in "Vitamin A" and "The The"."""
        kept = [word for word in self.all if word.key not in SMALL_WORDS]
        return kept + [word for word in self.all[-1:] if word.key == "a"] if kept else self.all

    @cached_property
    def run_together(self) -> str:
        """Without articles and spaces, so that "Spider-Man" is "the Spiderman", though "1 2" is not "12"."""
        words = [word for word in self.all[:-1] if word.key not in (*ARTICLES, "and")] + self.all[-1:]
        return "".join(f"<{word.key}>" if word.is_number else word.key for word in words) or self.text.strip(" \n.")

    @cached_property
    def forms(self) -> dict[str, list[int]]:
        """The places of the words that have each form."""
        places = defaultdict(list)
        for at, word in enumerate(self.all):
            for form in word.forms:
                places[form].append(at)
        return dict(places)

    def has(self, word: Word) -> bool:
        return any(form in self.forms for form in word.forms)

    def equals(self, other: "Words") -> bool:
        units = zip(self.name, other.name, strict=False)
        return self.run_together == other.run_together and all(a.matches(b) for a, b in units if a.unit and b.unit)

    def mentions(self, name: list[Word]) -> list[Mention]:
        """Where the words of a name stand, in their order. Small words or a middle name may come between them."""
        found = []
        for first in sorted({at for form in name[0].forms for at in self.forms.get(form, ())}) if name else ():
            if (last := self._end_of(name, first)) is not None:
                start, end = self.all[first].start, self.all[last].end
                before, after = self.text[max(start - _CONTEXT, 0) : start], self.text[end : end + _CONTEXT]
                found.append((self.all[first], Mention(start, end, before, after)))
        return [mention for word, mention in found if _is_used_as_a_name(word, mention, name)]

    def _end_of(self, name: list[Word], at: int) -> int | None:
        if not name[0].matches(self.all[at]):
            return None
        for wanted in name[1:]:
            following = self.all[at + 1 : at + 4]
            step = next((step for step, word in enumerate(following) if wanted.matches(word)), None)
            if step is None:
                return None
            found = following[step]
            if wanted.written.istitle() and found.written.istitle() and wanted.key != found.key:
                return None  # John Adams is no plural
            between = self.text[self.all[at].end : found.start]
            is_middle_name = following[0].written[0].isupper() and regex.fullmatch(r' "?[\p{L}.]+"? ', between)
            if not (is_middle_name or all(word.key in SMALL_WORDS for word in following[:step])):
                return None
            at += step + 1
        return at


words_of = lru_cache(maxsize=4096)(Words)
"""For texts that come again and again: gold answers and questions."""


def normalize(text: str) -> str:
    """Drop case, accents, punctuation and articles, as TriviaQA does, and write each number by its value."""
    return " ".join(word.key for word in Words(text).all if word.key not in ARTICLES)


def _word(match: regex.Match[str]) -> Word:
    if match["numeral"]:
        value = value_of((match["sign"] or "") + match["numeral"])
        unit = _UNITS.get((match["unit"] or "").lower(), "")
        return Word(str(value), match[0], match.start(), match.end(), is_number=True, unit=unit)
    key = match[0].casefold().translate(_WITHOUT_MARKS)
    return Word("and" if key == "&" else key, match[0], match.start(), match.end())


def _is_used_as_a_name(first: Word, mention: Mention, name: list[Word]) -> bool:
    """Tell "It is In." and "the US army" from "In Peru", "tell us" and "it's", and 인도입니다 from 인도네시아."""
    if _HANGUL.match(first.key):
        return not _HANGUL.match(mention.before[-1:]) and _KOREAN_WORD_END.match(mention.after) is not None
    is_letter = len(first.key) == 1 and first.key.isascii() and first.key.isalpha()
    if len(name) > 1 or not (is_letter or first.key in _EVERYDAY):
        return True
    if regex.search(r"\w'$", mention.before) or regex.match(r"'\w", mention.after):
        return False
    ends_clause = _ENDS_CLAUSE.match(mention.after) is not None
    if first.written.islower():
        return ends_clause and name[0].written.islower()
    if first.written in ("A", "I"):
        is_labelled = mention.before.lower().endswith(("option ", "choice "))
        return ends_clause or is_labelled or regex.match(r" (?:or|and|is|because)\b", mention.after) is not None
    return ends_clause or first.written.isupper() or regex.search(r"\w $", mention.before) is not None
