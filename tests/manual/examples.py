"""Runs the examples of a page of the manual as a reader would. docs/reference/code-map.md has the rules."""

import doctest
import re
import shlex
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt
from typer.testing import CliRunner

from metalocus.cli import app
from tests.serve.servers import as_a_process

DOCS = Path(__file__).parents[2] / "docs"
OUR_SERVER = "http://127.0.0.1:8000"


@dataclass
class Example:
    language: str
    text: str
    line: int
    file_name: str | None

    @property
    def commands(self):
        """The arguments of each line that begins with `metalocus`."""
        lines = self.text.replace("\\\n", " ").splitlines() if self.language in ("sh", "bash") else []
        return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("metalocus ")]

    @property
    def runs(self):
        return self.language in ("python", "pycon") or bool(self.commands)


def examples_of(page):
    """Its fenced blocks, but for those that follow a comment `<!-- not run: why -->`."""
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    examples = []
    for before, token in pairwise(tokens):
        if token.type == "fence" and not re.match(r"<!-- not run: \w", before.content):
            title = re.search(r'title="(.+?)"', token.info)
            examples.append(Example(token.info.partition(" ")[0], token.content, token.map[0] + 1, title and title[1]))
    return examples


def run_page(page, addresses=()):
    """Run the examples in order, in the current folder, and return the names that they define.

    `addresses` maps a URL in the examples to the one to use in its place.
    """
    names, addresses = {"__name__": "__main__"}, dict(addresses)
    with ExitStack() as servers:
        for example in examples_of(page):
            for written, real in addresses.items():
                example.text = example.text.replace(written, real)
            assert not example.runs or not re.search(r"(localhost|127\.0\.0\.1):80[08]0\b", example.text), (
                f"{page}:{example.line} would call a server that the test did not start"
            )
            if example.file_name:
                Path(example.file_name).write_text(example.text, encoding="utf-8")
            elif example.language == "python":
                exec(compile("\n" * example.line + example.text, page, "exec"), names)
            elif example.language == "pycon":
                run_doctest(example.text, names, page, example.line)
            for command, *arguments in example.commands:
                if command == "serve":
                    addresses[OUR_SERVER] = servers.enter_context(as_a_process(Path("server.log"), *arguments)).address
                else:
                    finished = CliRunner().invoke(app, [command, *arguments], catch_exceptions=False)
                    assert finished.exit_code == 0, finished.output
    return names


def run_doctest(text, names, source, line=0):
    test = doctest.DocTestParser().get_doctest(text, names, str(source), str(source), line)
    failed, attempted = doctest.DocTestRunner().run(test, clear_globs=False)
    assert attempted
    assert not failed
    names.update(test.globs)
