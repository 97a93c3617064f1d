"""A spreadsheet's cell as it is shown: 0.25 with the format `0%` is `25%`."""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction
from typing import Any

from babel.dates import format_date

ERROR_VALUE = re.compile(r"#(N/A|(NULL|DIV/0|VALUE|REF|NUM|SPILL|CALC|FIELD|ERROR)!|NAME\?)|Err:\d{3}")
_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_DATE_TOKEN = re.compile(rf"{_LITERAL}|AM/PM|y+|e+|m+|d+|h+|s+|.", re.IGNORECASE)
_NUMBER_TOKEN = re.compile(
    rf"{_LITERAL}|General|[#0?]* ?\?+/[?\d]+|\.?[#0?][#0?,]*(?:\.[#0?]*,*)?(?:E[+-]0+)?|.", re.I
)
# The system's own short date, whose order the file does not state.
_SHORT_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}


def shown(value: Any, number_format: str) -> str:
    """With English separators and names, since the file does not hold those of the machine that showed it."""
    if isinstance(value, bool):
        return str(value).upper()
    sections = re.findall(rf"(?:^|;)((?:{_LITERAL}|[^;])*)", number_format[:255])
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return _date(value, _SHORT_DATES.get(number_format, sections[0]))
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    index = 1 if value < 0 else 2 if value == 0 else 0
    if re.search(r"\[[<>=]", number_format):  # sections with conditions of their own
        return _general(value)
    if index < len(sections):
        return _number(abs(value), sections[index])
    return "-" * (value < 0) + _number(abs(value), sections[0])


def _general(value: float) -> str:
    return f"{value:.15g}".upper()


def _literal(token: str) -> str:
    if token[0] == "[":  # a colour, or a currency as in [$€-407]
        return token[2:-1].partition("-")[0] if token[1] == "$" else ""
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": ""}.get(token[0], token)


def _number(value: float, section: str) -> str:
    tokens = _NUMBER_TOKEN.findall(section)
    places = [index for index, token in enumerate(tokens) if re.match(r"\.?[#0?]| \?", token)]
    number = Decimal(_general(value)) * 100 ** tokens.count("%")
    pieces = [_general(value) if token.lower() in ("general", "@") else _literal(token) for token in tokens]
    if len(places) == 1:
        pieces[places[0]] = _digits(number, tokens[places[0]])
    elif places:  # groups of digits, as in a telephone number
        digits = _digits(number, "".join(tokens[index] for index in places))
        for index in reversed(places):
            cut = 0 if index == places[0] else max(len(digits) - len(tokens[index]), 0)
            digits, pieces[index] = digits[:cut], digits[cut:]
    return "".join(pieces).strip()


def _digits(number: Decimal, pattern: str) -> str:
    if "/" in pattern:
        whole, stated = int(number) if " " in pattern else 0, pattern.partition("/")[2]
        if stated.isdigit():
            above, below = round((number - whole) * int(stated)), int(stated)
        else:
            above, below = (
                Fraction(number - whole).limit_denominator(10 ** len(stated) - 1).as_integer_ratio()
            )
        return f"{whole or ''} {above}/{below}".strip() if above else str(whole)
    pattern, _, exponent = pattern.upper().partition("E")
    number /= 1000 ** (len(pattern) - len(pattern.rstrip(",")))
    before, point, after = pattern.rstrip(",").partition(".")
    if exponent:
        return f"{float(number):.{len(after)}E}"
    with localcontext(rounding=ROUND_HALF_UP):
        integer, _, decimals = f"{number:.{len(after)}f}".partition(".")
    integer = integer.lstrip("0").zfill(before.count("0"))
    if "," in before:
        integer = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", integer)
    return integer + point + decimals.rstrip("0").ljust(after.count("0"), "0")


def _date(value: datetime.date | datetime.time | datetime.timedelta, section: str) -> str:
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * ("s" in section)
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(1899, 12, 31), value)
    time = (
        value if isinstance(value, datetime.datetime) else datetime.datetime.combine(value, datetime.time())
    )
    tokens = _DATE_TOKEN.findall(section)
    kinds = [token[0].lower() for token in tokens if token[0].lower() in "ymdhs"]
    hour = (time.hour - 1) % 12 + 1 if "AM/PM" in section.upper() else time.hour
    era_year = time.year - 1911 if "404]" in section else time.year  # Taiwan counts from 1912
    pieces, seen = [], 0
    for token in tokens:
        kind, width = token[0].lower(), len(token)
        is_minute = kind == "m" and (kinds[seen - 1 : seen] == ["h"] or kinds[seen + 1 : seen + 2] == ["s"])
        seen += kind in "ymdhs"
        if token.upper() == "AM/PM":
            pieces.append("AM" if time.hour < 12 else "PM")
        elif kind in "ye":
            pieces.append(str(era_year) if kind == "e" else str(time.year)[-2 if width < 3 else 0 :])
        elif kind in "md" and width > 2:
            pieces.append(format_date(time, {"m": "M", "d": "E"}[kind] * min(width, 4), locale="en"))
        elif kind in "mdhs":
            fields = {
                "m": time.minute if is_minute else time.month,
                "d": time.day,
                "h": hour,
                "s": time.second,
            }
            pieces.append(f"{fields[kind]:0{width}}")
        else:
            pieces.append(_literal(token))
    return "".join(pieces).strip()
