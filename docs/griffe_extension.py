"""Two adjustments to what mkdocstrings reads from the source, for reference/api.md."""

from contextlib import suppress

import griffe


class ReadableReference(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """A docstring's `Example:` is shown as code, which otherwise only `Examples:` is."""
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

    def on_function(self, *, func, **_):
        """A default that is one of our constants is shown by its value, since a user cannot look up its name."""
        for parameter in func.parameters:
            default = parameter.default
            if isinstance(default, griffe.ExprName) and default.name.isupper():
                with suppress(KeyError, griffe.AliasResolutionError):  # griffe does not read `A, B = 1, 2`
                    parameter.default = func.modules_collection[default.canonical_path].value
