"""One question within its prompt, as a conversation or as plain text."""

from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question
from metalocus.text.writers import Messages, Writer, as_messages


def as_conversation(prompt: Prompt, question: Question, writer: Writer) -> Messages:
    """The instruction, the examples, the question's own earlier turns, and then the question."""
    system, earlier = _opening(prompt, question, writer)
    shots = [
        part
        for asked, answer in prompt.examples_for(question)
        for part in (prompt.fill_earlier(asked, question), answer)
    ]
    turns = [*as_messages(*shots), *earlier, {"role": "user", "content": prompt.fill(question, writer.literal)}]
    if not system:
        return turns
    if writer.takes_system:
        return [{"role": "system", "content": system}, *turns]
    return [turns[0] | {"content": f"{system}\n\n{turns[0]['content']}"}, *turns[1:]]


def as_plain_text(prompt: Prompt, question: Question, writer: Writer, space: str) -> str:
    """For a model with no chat template. Earlier turns read like more examples, with `space` before each answer."""
    system, earlier = _opening(prompt, question, writer)
    paragraphs = [system] if system else []
    paragraphs += [
        prompt.fill_earlier(asked, question) + space + answer for asked, answer in prompt.examples_for(question)
    ]
    previous = None
    for turn in earlier:
        if turn["role"] == "assistant" and previous == "user":
            paragraphs[-1] += space + turn["content"]
        else:
            paragraphs.append(
                prompt.fill_earlier(turn["content"], question) if turn["role"] == "user" else turn["content"]
            )
        previous = turn["role"]
    return "\n\n".join([*paragraphs, prompt.fill(question, writer.literal)])


def _opening(prompt: Prompt, question: Question, writer: Writer) -> tuple[str, Messages]:
    """Every instruction as one, since most templates take one only; and the other earlier turns."""
    history = [{**turn, "content": writer.literal(turn["content"])} for turn in prompt.shown(question).history]
    own = [turn["content"] for turn in history if turn["role"] == "system"]
    system = "\n\n".join(filter(None, [prompt.fill_system(question, writer.literal), *own]))
    return system, [turn for turn in history if turn["role"] != "system"]
