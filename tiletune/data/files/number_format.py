"""A number or a date as Excel shows it. Formats beyond the common ones are refused."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal

Moment = datetime.datetime | datetime.date | datetime.time

# Quoted or escaped text, padding, a code in brackets, a date's field, or any one character.
_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|general|am/pm|y+|m+|d+|h+|s+|.', re.IGNORECASE)
_COLOUR = re.compile(r"\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]", re.I)
_CURRENCY = re.compile(r"\[\$([^]-]*)(?:-([^]]*))?\]")
_ENGLISH = re.compile(r"0*[0-9a-f]{1,2}09|en(-\w+)?", re.IGNORECASE)
# A locale may also ask for other digits or another calendar: [$-107041E] shows 2024 as 2567.
_WESTERN = re.compile(r"((0?[01])?0?[0-2])?[0-9a-f]{4}|[0-9a-f]{0,3}|[a-z]+(-\w+)*(,(10)?1)?", re.I)
_NUMBER = re.compile(r"(?P<whole>[#?]*0*|[#?,]*[0,]*[#?0])(?P<point>\.(?P<places>0*[#?]*))?")
# The built-in short dates, as openpyxl spells them, and the system's long date and time.
_REGIONAL = re.compile(r"mm-dd-yy$|m/d/yy h:mm$|\[\$-(f800|f400|x-sys)", re.IGNORECASE)
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


class UnknownFormat(Exception):
    """Its message follows the cell's name."""


def shown_number(value: float, code: str) -> str:
    number = Decimal(f"{value:.15g}")  # all the digits that Excel keeps
    sections = _sections(code)
    chosen = 1 if number < 0 and len(sections) > 1 else 2 if not number and len(sections) > 2 else 0
    tokens = sections[chosen]
    sign = "-" if number < 0 and not chosen else ""
    number = abs(number).scaleb(2 * tokens.count("%"))
    digits = [at for at, token in enumerate(tokens) if token in "0#?"]
    if not digits:
        plain = f"{number.normalize():f}"
        texts = (plain if t.lower() in ("general", "@") else _literal(t, code) for t in tokens)
        return sign + "".join(texts).strip()
    start = digits[0] - (tokens[digits[0] - 1 : digits[0]] == ["."])
    before, pattern, after = (
        tokens[:start],
        tokens[start : digits[-1] + 1],
        tokens[digits[-1] + 1 :],
    )
    if after[:1] == [","]:  # it would divide by 1,000
        raise _unknown(code)
    text = _digits(number, pattern, code)
    around = ["".join(_literal(token, code) for token in side) for side in (before, after)]
    return (sign if re.search("[1-9]", text) else "") + text.join(around).strip()


def _digits(number: Decimal, pattern: list[str], code: str) -> str:
    if found := _NUMBER.fullmatch("".join(pattern)):
        places, width = found["places"] or "", found["whole"].count("0")
        rounded = number.quantize(Decimal(1).scaleb(-len(places)), context=_EXACT)
        whole, _, fraction = f"{rounded:f}".partition(".")
        whole = whole.lstrip("0").zfill(width)
        if "," in found["whole"]:
            whole = re.sub(r"(?<=.)(?=(...)+$)", ",", whole)
        point = "." if found["point"] else ""
        return whole + point + fraction.rstrip("0").ljust(places.count("0"), "0")
    if {*pattern} & {*"#?.,/"}:
        raise _unknown(code)
    # Zeros with text between them, as in 00000-0000. The first takes any further digits.
    padded = f"{number.quantize(Decimal(1), context=_EXACT):f}".zfill(pattern.count("0"))
    surplus = len(padded) - pattern.count("0")
    left = iter(padded[surplus:])
    return padded[:surplus] + "".join(
        next(left) if t == "0" else _literal(t, code) for t in pattern
    )


def shown_moment(value: Moment, code: str) -> str:
    if _REGIONAL.match(code):
        raise UnknownFormat(
            "has a date format that each computer shows in its own way. Give the column a custom "
            "format, such as yyyy-mm-dd"
        )
    tokens = _sections(code)[0]
    kinds = [token.lower() for token in tokens]
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value)
    # Excel rounds to whole seconds.
    moment = datetime.datetime.fromisoformat(str(value)) + datetime.timedelta(seconds=0.5)
    day, time = moment.date(), moment.time()
    hour = (time.hour % 12 or 12) if "am/pm" in kinds else time.hour
    texts = {"yy": f"{day.year % 100:02}", "yyyy": f"{day.year:04}"}
    numbers = {"m": day.month, "d": day.day, "h": hour, "n": time.minute, "s": time.second}
    for letter, number in numbers.items():
        texts |= {letter: str(number), letter * 2: f"{number:02}"}
    languages = (found[2] for found in map(_CURRENCY.fullmatch, tokens) if found and found[2])
    if all(map(_ENGLISH.fullmatch, languages)):
        month, weekday = _MONTHS.split()[day.month - 1], _DAYS.split()[day.weekday()]
        texts |= {"mmm": month[:3], "mmmm": month, "ddd": weekday[:3], "dddd": weekday}
        texts["am/pm"] = "AM" if time.hour < 12 else "PM"
    fields = [at for at, kind in enumerate(kinds) if kind[0] in "ymdhs"]
    letters = f" {''.join(kinds[at][0] for at in fields)} "
    for place, at in enumerate(fields, start=1):  # after hours or before seconds, m is minutes
        if kinds[at] in ("m", "mm") and (letters[place - 1] == "h" or letters[place + 1] == "s"):
            kinds[at] = "n" * len(kinds[at])
    pairs = zip(kinds, tokens, strict=True)
    return "".join(texts.get(kind) or _literal(token, code) for kind, token in pairs).strip()


def _sections(code: str) -> list[list[str]]:
    """The tokens for a positive number, a negative one, zero and text, as far as they are given."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str, code: str) -> str:
    if token[0] in "_*" or _COLOUR.fullmatch(token):
        return ""
    if token[0] in '"\\':
        return token[1:].removesuffix('"') if token[0] == '"' else token[1:]
    if (currency := _CURRENCY.fullmatch(token)) and _WESTERN.fullmatch(currency[2] or ""):
        return currency[1]
    if len(token) > 1 or (token.isascii() and token.isalnum()):
        raise _unknown(code)
    return token


def _unknown(code: str) -> UnknownFormat:
    return UnknownFormat(
        f"has the format {code!r:.60}, which tiletune cannot apply. Choose another, or save the "
        "sheet as CSV"
    )
