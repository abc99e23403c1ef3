"""What a question asks, apart from how it is put. The word lists are English; other text keeps all of its words."""

import re
from dataclasses import dataclass
from typing import NamedTuple


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


GRAMMAR = _words("a an the of in on at for by is are was were be do does did has have had 's that called")
COURTESY = _words(
    """a about also an and another answer answers ask asking brief briefly can concise concisely could curious do
    easy exactly excuse final following for give have hello help here hey hi i if in is it just keep kindly know
    last let me more my name next now ok okay one only out pardon phrase please pop q question quick quickly quiz
    reply respond short simple single so sorry tell thank thanks the there this time trivia us want was well with
    wonder wondering word words would you 'd 'm 's"""
)
REQUEST = re.compile(
    r"(?:(?:please|kindly|so|and|now|(?:can|could|would|will) you|do you (?:happen to )?(?:know|remember|recall)"
    r"|does anyone know|(?:may|can|could) i ask|any idea|i(?: 'd| would)? (?:like|love|want|need) to know"
    r"|i(?: 'm| am| was)? (?:wonder(?:ing)?|curious)|(?:tell|remind|give|show) (?:me|us)|let me know"
    r"|name|state|identify|give|provide|specify)(?: |$))+"
)
ASKS = {
    "what": "",
    "which": "",
    "who": "who",
    "whom": "who",
    "when": "when",
    "where": "where",
    "why": "why",
    "how": "how",
}
SYNONYMS = {
    word: role
    for role, words in {
        "author": "wrote written writer authored penned",
        "painter": "painted",
        "director": "directed",
        "composer": "composed",
        "inventor": "invented",
        "founder": "founded",
        "discoverer": "discovered",
    }.items()
    for word in words.split()
}
IMPLIED = {"capital": _words("city town serves as"), "author": _words("person"), "symbol": _words("chemical")}
DECISIVE = _words(
    """no not never except least most first second third fourth fifth last before after zero two three four five
    six seven eight nine ten eleven twelve twenty hundred thousand million billion half twice"""
)
CLAUSE_END = re.compile(r"((?<=\S)[,;:.?!]+(?:\s+|$)|\s[-–—]+\s(?=[^\W\d]{2})|\n+)")
TOKEN = re.compile(r"""(?<!\w)(?:"[^"]*"|'\w+')|(?<=\w)'\w+|(?<!\w)\.\w+|\d+(?:[.,:]\d+)*|\w+|[^\w\s,;:.?'"¿¡？。]""")
STRAIGHT = str.maketrans("‘’“”", "''\"\"")


@dataclass(frozen=True, slots=True)
class Wording:
    tokens: tuple[str, ...]
    """All but the courtesies, in lower case."""
    content: tuple[str, ...]
    """The words that carry meaning, in order."""
    anchors: tuple[str, ...]
    """Those that a rewording cannot change: names, numbers, symbols, quotations and negations."""
    asks: str
    """As in `when`. Empty for what and which, and for a who that the other words imply."""
    asides: frozenset[str]
    """The words of clauses that neither ask nor name anything."""

    @classmethod
    def of(cls, text: str) -> "Wording":
        content: list[str] = []
        tokens, anchors, asks, asides = [], [], [], set()
        for clause in _clauses(text.translate(STRAIGHT)):
            is_aside, start = not clause.is_subject, len(content)
            for place, token in enumerate(clause.tokens):
                word = token.casefold()
                tokens.append(word)
                if clause.is_anchor(place):
                    anchors.append(word.strip("\"'"))
                    content.append(anchors[-1])
                    is_aside = False
                elif word in ASKS:
                    asks.append(ASKS[word])
                    is_aside = False
                elif word not in GRAMMAR:
                    content.append(SYNONYMS.get(word, word))
            if is_aside:
                asides.update(content[start:])
        implied = {word for role in IMPLIED.keys() & content for word in IMPLIED[role]}.difference(anchors)
        content = [word for word in content if word not in implied]
        asked = " ".join(filter(None, asks))
        if asked == "who" and len(content) > len(anchors) > 0:
            asked = ""
        return cls(tuple(tokens), tuple(content), tuple(anchors), asked, frozenset(asides))


class _Clause(NamedTuple):
    tokens: list[str]
    starts_sentence: bool
    """Then its first word may owe a capital to its place."""
    is_subject: bool
    """It follows an instruction and a colon, as in "Translate: thank you"."""

    def is_anchor(self, place: int) -> bool:
        token, following = self.tokens[place], self.tokens[place + 1 : place + 2]
        if not token.isalpha():
            return token != "'s"
        word = token.casefold()
        if word in DECISIVE:
            return True
        if token[0].isupper() and token != "The" and (place > 0 or not self.starts_sentence):
            return True
        if not following:  # a grammar word is the subject in "the past tense of do"
            return place > 0 and word in GRAMMAR and self.tokens[place - 1] in ("of", "for", "word", "verb")
        could_be_name = following[0] == "'s" or (token[0].isupper() and following[0] in ("is", "was", "has"))
        return could_be_name and not (word in GRAMMAR or word in ASKS or word in COURTESY)


def _clauses(text: str) -> list[_Clause]:
    """Without courtesies such as "Quick question" and requests such as "can you tell me"."""
    pieces = CLAUSE_END.split(text.strip())
    clauses: list[_Clause] = []
    for before, piece in zip(["", *pieces[1::2]], pieces[::2], strict=True):
        tokens = TOKEN.findall(piece)
        words = [token.casefold() for token in tokens]
        is_subject, follows_comma = bool(clauses) and before.startswith(":"), before.startswith(",")
        if COURTESY.issuperset(words):
            holds_name = any(token[0].isupper() and token != "I" for token in tokens[0 if follows_comma else 1 :])
            if not (is_subject or holds_name):
                continue
            tokens = [f'"{token}"' for token in tokens] if is_subject else tokens
        request = REQUEST.match(" ".join(words))
        skipped = len(request[0].split()) if request else 0
        if is_subject and skipped == len(tokens):
            skipped = 0
        if tokens[skipped:]:
            clauses.append(_Clause(tokens[skipped:], not (skipped or follows_comma), is_subject))
    return clauses
