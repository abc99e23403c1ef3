"""Lets mkdocstrings show a docstring's `Example:` as code, which by itself it does only for `Examples:`."""

import griffe


class ExampleSections(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
