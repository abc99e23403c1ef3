"""Write docs/reference.md from the docstrings: python docs/make_reference.py"""

import inspect
import re
import textwrap
from pathlib import Path

import metalocus as ml

SETUP = """from pathlib import Path

import metalocus as ml

model = ml.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
cache = ml.capture(model, ml.load_questions("facts", limit=120))
pairs = ml.make_pairs(cache, n=16)
folder = Path("runs")
"""
INTRODUCTION = f"""# Reference

Generated from the docstrings by `python docs/make_reference.py`. [Interface](interface.md) describes the results.
Every example runs as a test, after:

```python
{SETUP}```
"""
INTERNAL = "# What follows is for"  # in a class, the members after this comment are the package's own
WITH_MEMBERS = ("Abstainer", "Cache")


def page():
    return "\n".join([INTRODUCTION, *(entry(name, getattr(ml, name)) for name in sorted(ml.__all__, key=str.lower))])


def entry(name, thing):
    call = "" if name.startswith("Metalocus") or name in WITH_MEMBERS else f"`{name}{signature(thing)}`\n\n"
    parts = [f"## {name}\n\n{call}{markdown(inspect.getdoc(thing))}\n"]
    source = inspect.getsource(thing).partition(INTERNAL)[0] if name in WITH_MEMBERS else ""
    for member in re.findall(r"^    def ([a-z]\w*)", source, re.MULTILINE):
        own = getattr(thing, member)
        heading = f"**`{name}.{member}{'' if isinstance(own, property) else signature(own)}`**"
        parts.append(f"{heading} {markdown(inspect.getdoc(own) or '')}".rstrip() + "\n")
    return "\n".join(parts)


def signature(thing):
    parameters = [own for own in inspect.signature(thing).parameters.values() if own.name != "self"]
    return str(inspect.Signature([own.replace(annotation=own.empty) for own in parameters]))


def markdown(docstring):
    text, _, example = docstring.partition("\n\nExample:\n")
    text, _, arguments = text.partition("\n\nArgs:\n")
    items = re.sub(r"^(\w+):", r"- `\1`:", textwrap.dedent(arguments), flags=re.MULTILINE).replace("\n    ", "\n  ")
    return "\n\n".join(filter(None, [text, items, example and f"```pycon\n{textwrap.dedent(example)}\n```"]))


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), encoding="utf-8")
