"""One spelling for each letter, number and date, so that texts can be compared word by word."""

import unicodedata
from decimal import Decimal
from fractions import Fraction

import regex
from text_to_num import alpha2digit

NUMERAL = r"""(?: (?:\d{1,9}\ (?=\d\d?/))? \d{1,30}/[1-9]\d{0,30}(?![.,/]?\d)
    | (?: \d{1,3}(?:,\d{3}){1,20}(?!\d) | \d{1,60} ) (?:\.\d{1,60})? (?:e[-+]?\d\d?(?!\d))?
    | (?<![\p{Latin}\d.])\.\d{1,60} )"""
"""A verbose pattern for what `value_of` reads."""

_ACCENT = regex.compile("[\u0300-\u036f\u064b-\u0652\u00ad\u200b\ufe0f™®©]")
_PLAIN = str.maketrans(
    dict(zip("øłđðıħØŁĐ", "olddihOLD", strict=True))
    | {"þ": "th", "æ": "ae", "œ": "oe", "Þ": "Th", "Æ": "Ae", "Œ": "Oe", "⁄": "/", "—": " - ", "。": ". "}
    | dict.fromkeys("’‘ʻʼ`", "'")
    | dict.fromkeys("−–‐‑‒", "-")
)
_LATEX = [
    (r"\\(?:text|math)[a-z]*\s?\{([^{}]*)\}", r"\1"),
    (r"(?<=\d)(?:,?\\[,!] ?|\{,\})(?=\d{3})", ","),
    (r"(?<=\d) ?\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2"),
    (r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2"),
    (r"\^\{?\\circ\}?", "°"),
    (r"\\([$%])", r"\1"),
    (r"\\[()\[\],;! ]", " "),
]
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "eighth": 8, "tenth": 10}
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8, "億": 8}
_SCALED = regex.compile(r"(?<![\d.,/])(\d{1,9}(?:\.\d{1,9})?) ?((?i:\L<scales>))(?![a-z])", scales=_SCALES)
_SHORT_SCALES = {"k": 3, "m": 6, "mn": 6, "b": 9, "bn": 9, "tn": 12}  # only of money, since 18m is also 18 metres
_SCALED_MONEY = regex.compile(r"(?<=\p{Sc})(\d{1,9}(?:\.\d{1,9})?) ?((?i:\L<scales>))(?![\w-])", scales=_SHORT_SCALES)
_OTHER_SEPARATORS = regex.compile(
    r"""(?x) (?<!\d[.,]?)
    (?| (\d{1,3}(?:\.\d{3}){1,20} | \d{1,3}(?:\ \d{3}){2,20} | \d{1,30}) , (\d\d?) (?![)\]])  # but (2,7] is an interval
      | (0) , (\d{3,30})
      | (\d{1,3}(?:\.\d{3}){2,20} | \d{1,3}(?:\ \d{3}){2,20} | \d\d?(?:,\d\d){1,20},\d{3}) ()
    ) (?![.,]?\d)"""
)
_POWER_OF_TEN = regex.compile(r"(?<=\d) ?(?:[x×*]|\\times|\\cdot) ?10\^(?|\{(-?\d\d?)\}|(-?\d\d?)(?!\d))")
_NOT_COUNTS = regex.compile(
    r"(?i)\b((?:hundred|thousand|million|billion)s|(?<=\bone )\L<parts>|\L<parts>s)\b", parts=_PARTS
)
_FRACTION = regex.compile(
    r"(?i)\b(?:(\d+) and )?(?|([1-9]) (\L<parts>)s?|(a) (half|quarter)|^()(half)(?=\W*$))\b", parts=_PARTS
)
_HAN_NUMBER = regex.compile("[零〇一二三四五六七八九十百千]{1,20}")
_MONTHS = regex.split(" ", " January February March April May June July August September October November December")
_MONTH = "|".join(f"{name[:3]}(?:{name[3:]})?" for name in _MONTHS[1:]) + "|sept"
_DAY = r"([0-3]?\d)(?:st|nd|rd|th)?"
_DAY_AND_MONTH = regex.compile(
    rf"(?i)\b(?|{_DAY} (?:of )?({_MONTH})|(?=\w+\.? (?:the )?{_DAY}\b(?![.,:]\d))({_MONTH})\.? (?:the )?\w+)\b\.?"
)
_MONTH_AND_YEAR = regex.compile(rf"(?i)\b({_MONTH})[.,]? (?:of )?(\d{{4}})\b")
_YEAR_FIRST = regex.compile(r"(?<!\d)(\d{4})[-/年](0?[1-9]|1[0-2])[-/月]([0-3]?\d)(?!\d)日?")
_YEAR_LAST = regex.compile(r"(?<![\d./-])([0-3]?\d)([-/.])([0-3]?\d)\2(\d{4})(?!\d)")
_YEARS = regex.compile(r"(?<![\d./-])(1\d|20)(\d\d)-(\d\d)(?![-/.]?\d)")
_HYPHEN = regex.compile(r"(?<=[a-zA-Z]{2})-(?=[a-zA-Z]{2})")
_MINUS = regex.compile(r"(?i)(?<!\d )\b(?:minus|negative) (?=\.?\d)")


def fold(text: str) -> str:
    """Without accents, and with one form of each letter, digit, dash and apostrophe. Case is kept."""
    if text.isascii():
        return text
    text = regex.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", _ACCENT.sub("", text.replace("´", "'")))
    text = regex.sub(r"(?<=\d)(?=[⁻⁰¹²³⁴-⁹])", "^", text)
    return unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text))).translate(_PLAIN)


def without_latex(text: str) -> str:
    """Without the LaTeX that only lays out words and plain numbers. Real formulas stay."""
    for pattern, replacement in _LATEX if "\\" in text or "{" in text else ():
        text = regex.sub(pattern, replacement, text)
    return text


def with_english_separators(text: str) -> str:
    """2.5 for 2,5, and 1000000 for 1.000.000, 1 000 000 or 10,00,000. What English can read, such as 1,200, stays."""

    def rewritten(number: regex.Match[str]) -> str:
        whole, decimals = regex.sub(r"\D", "", number[1]), number[2]
        return f"{whole}.{decimals}" if decimals else whole

    return _OTHER_SEPARATORS.sub(rewritten, text)


def numbers_in_figures(text: str) -> str:
    """21 for "twenty-one" and 二十一, 3/4 for "three quarters", 2500000 for "2.5 million", and -9 for "minus 9"."""
    text = _HAN_NUMBER.sub(lambda number: str(_han_value(number[0])), text)
    text = _SCALED_MONEY.sub(_scaled, _SCALED.sub(_scaled, text))
    text = _POWER_OF_TEN.sub(r"e\1", text)
    text = _HYPHEN.sub(" ", text)
    pieces = _NOT_COUNTS.split(text)
    pieces[::2] = [alpha2digit(piece, "en", 0) for piece in pieces[::2]]
    text = _FRACTION.sub(_fraction_in_figures, "".join(pieces))
    return _MINUS.sub("-", text)


def dates_in_words(text: str, *, month_first: bool = False) -> str:
    """Every date as "14 March 1879". `month_first` says how to read one such as 4/7/1776, which has two readings."""

    def year_last(date: regex.Match[str]) -> str:
        day, month = int(date[1]), int(date[3])
        if month > 12 or (month_first and day <= 12):
            day, month = month, day
        return f"{day} {_MONTHS[month]} {date[4]}" if 1 <= month <= 12 else date[0]

    text = _DAY_AND_MONTH.sub(lambda date: f"{int(date[1])} {_month_named(date[2])}", text)
    text = _MONTH_AND_YEAR.sub(lambda date: f"{_month_named(date[1])} {date[2]}", text)
    text = _YEAR_FIRST.sub(lambda date: f"{int(date[3])} {_MONTHS[int(date[2])]} {date[1]}", text)
    text = _YEAR_LAST.sub(year_last, text)
    return _YEARS.sub(lambda years: f"{years[1]}{years[2]}-{int(years[1]) + (years[3] < years[2])}{years[3]}", text)


def value_of(numeral: str) -> Fraction:
    """Of a `NUMERAL`, such as 1,200.50 or 2 1/2, with or without a minus sign."""
    size = sum(map(Fraction, numeral.removeprefix("-").replace(",", "").split()), Fraction())
    return -size if numeral.startswith("-") else size


def _scaled(number: regex.Match[str]) -> str:
    return f"{Decimal(number[1]).scaleb((_SCALES | _SHORT_SCALES)[number[2].casefold()]):f}"


def _fraction_in_figures(fraction: regex.Match[str]) -> str:
    whole, count, part = fraction.groups()
    return f"{whole or ''} {count if count.isdigit() else 1}/{_PARTS[part.lower()]}".lstrip()


def _han_value(numeral: str) -> int:
    total = digits = 0
    for value in (int(unicodedata.numeric(character)) for character in numeral):
        total, digits = (total + (digits or 1) * value, 0) if value >= 10 else (total, 10 * digits + value)
    return total + digits


def _month_named(written: str) -> str:
    return next(name for name in _MONTHS if name[:3] == written[:3].title())
