"""The part of a reply that is its answer."""

import re

_THOUGHT_END = re.compile(r"</think(?:ing)?>|\[/THINK\]", re.IGNORECASE)
_THOUGHT_START = re.compile(r"<think(?:ing)?>|\[THINK\]", re.IGNORECASE)
BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]{0,200}+\}){1,200}+)\}")
_ANNOUNCEMENT = re.compile(
    r"(?<!#)####(?= ?[-$]?\d)|\bfinal answer\**:|(?<!n't think )(?<!not think )(?<!if )(?<!whether )"
    r"\b(?:the|my) (?:final |correct |right )?answer is\b"
    r"(?! (?:correct|right|helpful|based|because|not|clear|obvious|well)\b)",
    re.IGNORECASE,
)
_ITEM_NUMBER = re.compile(r"(?<!\S)(?:\d\d?[.)]|\(?[A-Ja-j]\)) (?=\S)")
_NUMBERED_LIST = re.compile(r"(?:^|[:\n] ?)(?:1[.)]|\(?[Aa]\)) [^\n]{1,200}?\s(?:2[.)]|\(?[Bb]\)) ")


def final_answer(reply: str) -> str | None:
    """What follows the thought and any "the answer is". `None` if the reply ends inside its only thought."""
    text, *unfinished = _THOUGHT_START.split(_THOUGHT_END.split(reply)[-1], maxsplit=1)
    if unfinished and not text.strip():
        return None
    if boxed := BOXED.findall(text):
        return re.sub(r"\\(?:text|math)[a-z]*", "", boxed[-1])
    announced = _ANNOUNCEMENT.split(text)[-1]
    if any(map(str.isalnum, announced)):
        text = announced
    return _ITEM_NUMBER.sub("\n", text) if _NUMBERED_LIST.search(text) else text
