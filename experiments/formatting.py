"""Numbers and tables as data/results/ shows them."""


def signed(value, digits=2):
    return f"{value:z.{digits}f}".replace("-", "−")


def said(value, low, high, digits=2):
    return f"{signed(value, digits)} [{signed(low, digits)}, {signed(high, digits)}]"


def interval(effect):
    return said(effect["value"], effect["low"], effect["high"])


def table(header, rows):
    return "\n".join("| " + " | ".join(cells) + " |" for cells in (header, ["---"] * len(header), *rows))


def by_column(columns):
    """A table from a dictionary of columns, each of which is a dictionary by the row's name."""
    names = dict.fromkeys(name for column in columns.values() for name in column)
    return table(["", *columns], [[name, *(column.get(name, "") for column in columns.values())] for name in names])
