"""Signs that a prompt is not what its author meant. They earn a warning; the tokens stay as they were asked for."""

import re
from collections.abc import Collection

from metalocus.errors import InputError
from metalocus.text.writers import Writer, as_messages

_MESSAGE = "zqzq"
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_NAMED_BASE = re.compile(r"[-_](base|pt)($|[-_])", re.IGNORECASE)
_NAMED_CHAT = re.compile(r"instruct|chat|(^|[-_])(it|sft|dpo)($|[-_])", re.IGNORECASE)


def chat_markup(writer: Writer) -> re.Pattern[str] | None:
    """Matches text in which the model's chat template has already marked a user's turn."""
    if not writer.has_template:
        return None
    try:
        before, _, after = writer.chat_text(as_messages(_MESSAGE)).replace("▁", " ").partition(_MESSAGE)
    except InputError:  # under chat=False, the template need not work
        return None
    last_lines = before.strip().splitlines()
    if not last_lines or not after.strip():
        return None
    tags_before = list(re.finditer(_TAG, last_lines[-1]))
    opening = last_lines[-1][tags_before[-1].start() if tags_before else 0 :].strip()  # such as <|im_start|>user
    closing = re.findall(rf"{_TAG}|.+", after.strip())[0].strip()
    start, end = (re.escape(part).replace(r"\ ", "[ ▁]") for part in (opening, closing))
    # The text opens with a tagged turn, or holds a whole turn. A bare "User:" or "Question:" is not enough.
    return re.compile(rf"\A(?:\s*(?:{_TAG}))*\s*{start}(?<![:.])|{start}.*?{end}", re.DOTALL)


def looks_like_base_model(name: str, end_ids: Collection[int], after_reply: Collection[int]) -> bool:
    """A chat model is trained to end its reply, and declares that token. A base model has only its end of text."""
    name = re.split(r"[/\\]", name)[-1]
    if _NAMED_CHAT.search(name):
        return False
    return bool(_NAMED_BASE.search(name)) or (len(end_ids) == 1 and not set(end_ids) & set(after_reply))
