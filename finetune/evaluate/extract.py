"""Read a number, an option's letter or a JSON value out of an answer's text."""

import json
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

MAX_NUMBER_CHARACTERS = 1000  # A longer run of digits is a model in a loop.
MAX_JSON_ATTEMPTS = 200

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}\b)?"
NUMBER = re.compile(
    # A hyphen after a word or a bracket is no sign, as in `10-3` or `COVID-19`.
    r"(?P<sign>(?<![A-Za-z\d)\]}%-])[-\u2212](?:\\?[$€£¥₹])?)?"
    rf"(?:\\[dt]?frac\{{(?P<top>-?{_DECIMAL})\}}\{{(?P<bottom>{_DECIMAL})\}}"
    rf"|(?P<value>{_DECIMAL})(?:/(?P<divisor>{_DECIMAL}))?)"
)
_UNIT_POWER = re.compile(r"(?<=[A-Za-z])\^\{?\d\}?")  # as in `12 cm^2`

_WRAPPING = r"[\s*_`$\"'(\[{]*+"
_ONLY_LETTER = re.compile(rf"{_WRAPPING}([A-Za-z])[\s*_`$\"')\]}}.:]*")
# `A` and `I` are words too, so before another word they need a verb to be options.
_CAPITAL = r"(?:[B-HJ-Z]|[AI](?! (?!is\b|because\b|or\b|and\b)[a-z]))(?![\w'\u2019-]|\.\w)"
_STATED_LETTER = re.compile(
    r"(?:(?i:\b(?:answer|choice|option)(?:\W{0,4}(?:is|would be|should be)\b\W{0,2}?|[*\"]*:)"
    r"\s*+(?:option|choice|letter)?)|####|\\boxed\{(?:\\text\w*\{)?|<answer>)"
    rf"{_WRAPPING}({_CAPITAL}|[a-z](?=[)\]}}*<]|\.?[ \t]*(?:\n|\Z)))"
)
_LABEL = re.compile(r"^[ \t*]*(?:[(\[]?([A-Za-z])[)\]]|([A-Z])[.:](?!\w)|([A-Z]) - )", re.MULTILINE)
_ANY_LETTER = re.compile(rf"(?<![\w'\u2019.°-])(?=[A-J])({_CAPITAL})")

_FENCED = re.compile(r"```[ \t]*+(?:json\w*+)?\s*+(?=[{\[])", re.IGNORECASE)
_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=str, strict=False)


def last_number(text: str) -> Fraction | None:
    """Return the last number's exact value. It may have a sign, commas, or be a fraction."""
    text = _UNIT_POWER.sub("", text.replace("{,}", ","))
    matches = list(NUMBER.finditer(text))
    if not matches or len((last := matches[-1])[0]) > MAX_NUMBER_CHARACTERS:
        return None
    parts = last["top"] or last["value"], last["bottom"] or last["divisor"] or "1"
    top, bottom = (Fraction(Decimal(part.replace(",", ""))) for part in parts)
    return (-1 if last["sign"] else 1) * top / bottom if bottom else None


def stated_letter(text: str) -> str | None:
    """Return the option that `text` gives as its answer: alone, as `the answer is B`, or first."""
    text = text.strip()
    if alone := _ONLY_LETTER.fullmatch(text.partition("\n")[0]):
        return alone[1].upper()
    if stated := _STATED_LETTER.findall(text):
        return stated[-1].upper()
    labels = ["".join(groups).upper() for groups in _LABEL.findall(text)]
    return labels[0] if _LABEL.match(text) and len(set(labels)) == 1 else None


def chosen_letter(text: str) -> str | None:
    """Return the `stated_letter`, or else the option that `text` mentions, if only one."""
    mentioned = set(_ANY_LETTER.findall(text))
    return stated_letter(text) or (mentioned.pop() if len(mentioned) == 1 else None)


def find_json(text: str, kind: type | None = None) -> Any:
    """Return the first JSON object or array in a code fence, or else in `text`, or None.

    With `kind`, which is dict or list, values of the other kind are passed over.
    """
    starts = [fence.end() for fence in _FENCED.finditer(text)]
    starts += [bracket.start() for bracket in re.finditer(r"[{\[]", text)]
    passed_over = range(0)
    for start in starts[:MAX_JSON_ATTEMPTS]:
        if start in passed_over:
            continue
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            passed_over = range(start, error.pos)  # A part of a broken value is no answer.
        except (ValueError, ArithmeticError, RecursionError):  # too many digits, or too deep
            return None
        else:
            if kind is None or isinstance(value, kind):
                return value
            passed_over = range(start, end)
    return None
