"""Reads numbers with units from a program's output, and converts and formats them.

This file is copied into reproducers, so it keeps to Python 3.7 and the standard library.
"""

from __future__ import annotations

import math
import re
from collections import deque
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache


class Better(Enum):
    LOWER = "lower"
    HIGHER = "higher"


@dataclass(frozen=True)
class Quantity:
    """A number and its unit.

    `unit` has no prefix: `s`, `s/op`, `B`, `B/s`, `img/s` or `%`. It is empty if unknown.
    """

    value: float
    unit: str = ""


class NoNumberError(ValueError):
    """A pattern gave no number. The message says what it found instead."""


def better(unit: str) -> Better | None:
    """Returns which way is better: lower for a time, higher for a rate, and otherwise None."""
    if unit == "s" or unit.startswith("s/"):
        return Better.LOWER
    return Better.HIGHER if unit.endswith("/s") else None


_LABELS = {
    Better.LOWER: re.compile(r"(?i)(?<![a-z])(?:took|time|elapsed|latency|duration)(?![a-z])"),
    Better.HIGHER: re.compile(r"(?i)throughput|bandwidth|busbw|algbw"),
}


def better_by_words(pattern: str) -> Better | None:
    """Returns which way is better by the words of a pattern, for a number that has no unit."""
    named = [way for way, words in _LABELS.items() if words.search(pattern)]
    return named[0] if len(named) == 1 else None


def convert(value: float, unit: str, wanted: str) -> float | None:
    """Returns the value in the wanted unit, or None if the two units cannot be compared."""
    if unit == wanted:
        return value
    return 1 / value if value and _are_reciprocal(unit, wanted) else None


def show(value: float, unit: str = "") -> str:
    """Formats the value to four digits, with the prefix that suits its size."""
    prefixes: dict[str, float] = {}
    if better(unit) is Better.LOWER:
        prefixes = {"": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
    elif unit.split("/")[0] in ("B", "flop"):
        prefixes = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3}
    prefix = next((it for it, size in prefixes.items() if size <= abs(value) < math.inf), "")
    return f"{float(f'{value / prefixes.get(prefix, 1):.4g}'):,.12g} {prefix}{unit}".strip()


def _are_reciprocal(one: str, other: str) -> bool:
    return "/" in one and one.split("/") == other.split("/")[::-1]


# Units

_SECONDS = {
    name: size
    for size, names in (
        (1e-12, "ps"),
        (1e-9, "ns nsec nsecs nanosecond nanoseconds"),
        (1e-6, "us \xb5s \u03bcs usec usecs \xb5sec microsecond microseconds"),
        (1e-3, "ms msec msecs millis millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "day days"),
    )
    for name in names.split()
}
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "p": 5}
_RATES = {"hz": "", "fps": "frame", "qps": "query", "rps": "req", "tps": "", "iops": "op"}
_RATES.update(bps="bit", flops="flop", pps="packet")
# Only these take a prefix, or "Tokens" and "keys" would have one.
_THINGS = {
    name: names.split()[0]
    for names in (
        "it iter iteration",
        "img image im",
        "tok token",
        "req request",
        "elem element",
        "msg message",
        "op operation",
        "query queries",
        "batch batches",
        *"bit byte example flop frame item line packet row sample step word".split(),  # noqa: SIM905
    )
    for name in names.split()
}


@lru_cache(maxsize=1024)
def _unit(text: str) -> Quantity | None:
    """Parses a unit, and returns its size in the unit without prefixes: "ms" is 0.001 s."""
    top, *rest = re.split(r" ?/ ?| per |_per_", text)
    if top == "%":
        return Quantity(1, top)
    if rest and rest[0].lower() in _SECONDS and top.lower() not in _SECONDS:
        each = _amount(top) or Quantity(1, _singular(top))
        return Quantity(each.value / _SECONDS[rest[0].lower()], f"{each.unit}/s")
    per = f"/{_singular(rest[0])}" if rest and "/" in text else ""
    seconds = _SECONDS.get(top if len(top) == 1 else top.lower())
    if seconds:
        return Quantity(seconds, f"s{per}")
    for name, thing in _RATES.items():
        prefix = top[: -len(name)].lower()
        if top.lower().endswith(name) and prefix in _POWERS:
            counted = "B" if top.endswith("Bps") else thing
            rate = _amount(counted) or Quantity(1, counted)
            return Quantity(rate.value * 1000 ** _POWERS[prefix], f"{rate.unit}/s")
    amount = _amount(top)
    return Quantity(amount.value, f"B{per}") if amount and amount.unit == "B" else None


def _amount(word: str) -> Quantity | None:
    """Parses a known noun with any prefix, such as MiB, Gbit or kimg, or else a prefix alone."""
    for split in range(3):
        prefix, name = word[:split], word[split:]
        if not re.fullmatch(r"([kKMGTP]i?)?", prefix) and word.lower() not in ("mb", "gb"):
            return None
        size = (1024 if prefix[1:] else 1000) ** _POWERS.get(prefix[:1].lower(), 0)
        thing = _singular(name)
        if name == "B" or thing == "byte" or (name == "b" and prefix.islower()):
            return Quantity(size, "B")
        if thing == "bit" or (name == "b" and prefix):
            return Quantity(size / 8, "B")
        if thing in _THINGS or not name:
            return Quantity(size, thing)
    return None


def _singular(word: str) -> str:
    word = word.lower()
    return _THINGS.get(word) or _THINGS.get(word[:-1] if word.endswith("s") else "") or word


# Numbers

_SIGN = r"(?:(?<![\w.+-])[-+\u2212])?"
_GROUPED = r"(?<!\d,)[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?!,?\d)|\d{1,3}(?:['_\u202f\xa0]\d{3})+(?!\d)"
_DECIMAL_COMMA = r"(?<!\d,)(?:\d{1,3}(?:\.\d{3})+|\d+),\d+(?![,.]?\d)"
_NOT_FINITE = r"(?<![^\W_])(?i:nan|inf(?:inity)?)(?=(?:[num]?s|it/s)?\b)"
_NUMBER = (
    rf"(?:(?:{_GROUPED})(?:\.\d+)?|{_DECIMAL_COMMA}|\d+(?:\.\d+|\.(?=[eE]))?|(?<![\w.])\.\d+)"
    rf"(?:[eE][-+]?\d+)?|{_NOT_FINITE}"
)
_PART = r"(\d+(?:[.,]\d+)?) ?({})(?![a-z])"
_PARTS = ("d|days?", "h|hrs?|hours?", "m|mins?|minutes?", "s|secs?|seconds?", "ms")
_PART_SECONDS = (86400, 3600, 60, 1, 1e-3)
# Keras prints the total and then the time of a step, as in "2s 990ms/step".
_DURATION = re.compile("".join(f"(?:{_PART.format(it)}(?!/),? ?)?" for it in _PARTS))
_CLOCK = re.compile(r"(?:(\d+)(?: days?, |-))?(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)(?![\d:])")
_START = re.compile(rf"(?P<sign>{_SIGN})(?P<number>{_NUMBER})")
_SCALE = re.compile(r"(?:[kKMGT]i?| [kKMG](?= ?/| [^\W\d])| (?:thousand|million|billion))\b")
_WORD_POWERS = {"thousand": 1, "million": 2, "billion": 3}
_SPREAD = re.compile(r" ?\(?(?:\xb1|\+/?-) ?[\d.,]+%?\)?")
_UNIT = r"%|[^\W\d_]*(?:(?: ?/ ?| per |_per_)[^\W\d_]+)+|[^\W\d_]+"
_UNIT_AFTER = re.compile(rf"[ \t\xa0]*({_UNIT})")
_LABEL_START = re.compile(r"[|,;\t]|[:=] *[-+]?\.?\d\S*|\d ?[^\W\d_]*/\w+")
_UNIT_IN_LABEL = re.compile(
    rf"(?<!\w)[(\[]({_UNIT})[)\]]|([^\W\d_]+(?:/| per |_per_)[^\W\d_]+)|_([^\W\d_]+)\W*$"
)


def _quantity_at(line: str, start: re.Match[str]) -> tuple[Quantity, int]:
    """Returns the quantity that begins with this number, and where it ends."""
    sign = -1 if start["sign"] in ("-", "\u2212") else 1
    duration = _duration_at(line, start.start("number"))
    if duration:
        return Quantity(sign * duration[0], "s"), duration[1]
    value, end = sign * _value(start["number"]), start.end()
    scale = _SCALE.match(line, end)
    if scale:
        name, end = scale[0].strip(), scale.end()
        power = _WORD_POWERS.get(name) or _POWERS[name[0].lower()]
        value *= (1024 if name.endswith("i") else 1000) ** power
    label, spread = line[: start.start()], _SPREAD.match(line, end)
    after = _UNIT_AFTER.match(line, spread.end() if spread else end)
    unit = _unit(after[1]) if after and not _is_next_label(after, label) else None
    if after and unit and not spread:
        end = after.end()
    unit = unit or _unit_of_label(label) or Quantity(1)
    value = float(f"{value * unit.value:.15g}")
    if unit.unit == "s/it" and value:  # tqdm inverts a rate below one iteration a second.
        return Quantity(1 / value, "it/s"), end
    return Quantity(value, unit.unit), end


def _value(number: str) -> float:
    if "," in number and not re.match(_GROUPED, number):
        number = number.replace(".", "").replace(",", ".")
    return float(re.sub(r"[,'_\u202f\xa0]", "", number))


def _duration_at(line: str, position: int) -> tuple[float, int] | None:
    """Returns the seconds of a time in parts, such as 1m2.5s or 1:02.5, and where it ends."""
    clock = _CLOCK.match(line, position)
    found = clock or _DURATION.match(line, position)
    if not found:
        return None
    parts = found.groups() if clock else found.groups()[::2]
    given = [part for part in parts if part]
    is_minutes = re.fullmatch(r"[\d.]+m,? ?", found[0])
    if not (given[1:] or is_minutes) or not all(map(str.isdigit, given[:-1])):
        return None
    amounts = (float(part.replace(",", ".")) if part else 0 for part in parts)
    return sum(amount * size for amount, size in zip(amounts, _PART_SECONDS)), found.end()


def _is_next_label(word: re.Match[str], label: str) -> bool:
    """Returns whether a word like a unit names the next number, as in "loss: 2 img/s: 90"."""
    rest = word.string[word.end() :]
    if word[1] == "min" and re.match(r":? +[-+]?\.?\d", rest):
        return True
    follows_suit = label.rstrip().endswith(":") and re.match(r": *[-+]?\.?\d", rest)
    return bool(word[0] != word[1] and (rest.startswith("=") or follows_suit))


def _unit_of_label(before: str) -> Quantity | None:
    """Returns the unit in the words before a number, as in "Img/sec: 90" or "time (ms): 12"."""
    for found in _UNIT_IN_LABEL.finditer(_LABEL_START.split(before)[-1]):
        unit = _unit(found[1] or found[2] or found[3])
        if unit:
            return unit
    return None


# Patterns

_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_REGEX_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?P<\w+>|\(\?[a-zA-Z]*|.", re.DOTALL)
_GAP = r"(?:(?: |\\s|\\ )[*+?]?)*"
_ANY_NUMBER = rf"{_SIGN}(?<!\d)(?:\d+[hm:]){{0,2}}(?:{_NUMBER})[kKMG]?(?!\.?\d)"
_AROUND = 200


@dataclass(frozen=True)
class _Reader:
    """A user's pattern, cut at its first group. `unit` is one that it spells out after that."""

    flags: int
    before: str
    group: str
    after: str
    unit: Quantity | None
    after_unit: str

    @property
    def has_label(self) -> bool:
        return _has_word(self.before)

    def regex(self, any_unit: bool = False) -> re.Pattern[str]:
        """Returns the pattern, with its group widened to any number if words say which is meant."""
        group, after = self.group, self.after
        if self.has_label or _has_word(after):
            opening = _REGEX_TOKEN.findall(group)[0]
            group = f"{opening}(?-x:{_ANY_NUMBER})|{group[len(opening) :]}"
        if any_unit:
            after = rf"[ \t]*(?-x:{_UNIT})(?:[ ]?[\d.]+[ ]?s\b)?{self.after_unit}"
        return re.compile(self.before + group + after, self.flags)


def _has_word(regex: str) -> bool:
    return any(len(token) == 1 and token.isalpha() for token in _REGEX_TOKEN.findall(regex))


@lru_cache(maxsize=8)
def _reader(pattern: re.Pattern[str]) -> _Reader:
    source, start, depth = pattern.pattern, 0, 0
    for token in _REGEX_TOKEN.finditer(source):
        if depth:
            depth += token[0].startswith("(") - (token[0] == ")")
            if not depth:
                break
        elif token[0] == "(" or token[0].startswith("(?P<"):
            start, depth = token.start(), 1
    before, group, after = source[:start], source[start : token.end()], source[token.end() :]
    spelt = re.match(rf"{_GAP}({_UNIT})(?![?*+{{])", after.replace("\\/", "/"))
    rest = after.replace("\\/", "/")[spelt.end() :] if spelt else ""
    return _Reader(pattern.flags, before, group, after, _unit(spelt[1]) if spelt else None, rest)


def _plain(output: str) -> str:
    """Returns the output without colours and cursor movements."""
    return _COLOUR.sub("", output)


def read(pattern: re.Pattern[str], output: str) -> Quantity:
    """Returns the number, with its unit, that the first group of the pattern's last match overlaps.

    Programs choose the unit to suit the size, so a pattern that spells out one unit also reads the
    others of its kind, where its own is not printed.
    """
    match = _find(pattern, output)
    if match is None:
        raise NoNumberError("matches nothing in the output")
    quantity = _whole(_reader(pattern), match)
    if quantity is None:
        raise NoNumberError(f"gives {(match[1] or '')[:40]!r}, not a number")
    return quantity


def excerpt(pattern: re.Pattern[str], output: str) -> str:
    """Returns the lines that `read` takes its number from. They can stand in for the output."""
    match = _find(pattern, output)
    if match is None:
        return ""
    text = match.string
    end = text.find("\n", max(match.end() - 1, match.start())) + 1 or len(text)
    return text[text.rfind("\n", 0, match.start()) + 1 : end]


def _find(pattern: re.Pattern[str], output: str) -> re.Match[str] | None:
    reader, text = _reader(pattern), _plain(output)
    last = _last(reader.regex(), text)
    if reader.unit and (last is None or "/" in reader.unit.unit):
        last = _in_another_unit(reader, reader.unit.unit, text, last) or last
    return last or _last(pattern, output)  # The pattern may spell out the colours.


def _last(regex: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next(iter(deque(regex.finditer(text), maxlen=1)), None)


def _in_another_unit(
    reader: _Reader, unit: str, text: str, last: re.Match[str] | None
) -> re.Match[str] | None:
    """Returns the last match in another unit of the same kind.

    A time with no label must be the only one. After `last`, which is a match in the unit itself,
    only the reciprocal of a rate counts as the same figure.
    """
    found = []
    for match in reader.regex(any_unit=True).finditer(text, last.end() if last else 0):
        if last and _is_time_per(match) == _is_time_per(last):
            continue
        word = _UNIT_AFTER.match(text, match.end(1))
        other = _unit(word[1]) if word else None
        if other and (other.unit == unit or _are_reciprocal(other.unit, unit)):
            found.append(match)
    if not found or (found[1:] and not reader.has_label and "/" not in unit):
        return None
    return found[-1]


def _is_time_per(match: re.Match[str]) -> bool:
    return match.string[match.end(1) : match.end()].lstrip().startswith("s/")


def _whole(reader: _Reader, match: re.Match[str]) -> Quantity | None:
    """Returns the quantity that the match's group overlaps, or None if it is not exactly one."""
    text, (first, end) = match.string, match.span(1)
    if first == end:
        return None
    # A comma that the pattern spells out divides columns.
    head = "" if reader.before.endswith(",") else text[max(first - _AROUND, 0) : first]
    tail = "" if reader.after.startswith(",") else text[end : end + _AROUND]
    head, tail = re.split(r"[\r\n]", _plain(head))[-1], re.split(r"[\r\n]", _plain(tail))[0]
    group = _plain(match[1])
    if re.fullmatch(r" *\d{1,3}( \d{3})+([.,]\d+)? *", group):
        group = re.sub(r"(?<=\d) (?=\d)", "", group)
    line, position = head + group + tail, 0
    while True:
        start = _START.search(line, position)
        if start is None or start.start() >= len(head + group):
            return None
        quantity, position = _quantity_at(line, start)
        if position > len(head) and re.search(r"\w", line[len(head) : position]):
            left = _SPREAD.sub("", line[position : len(head + group)])
            return None if re.search(r"\d", left) else quantity
