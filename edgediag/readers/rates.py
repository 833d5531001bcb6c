"""Parses sample rates from file headers and user input, and reconciles several rates of one signal."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

from edgediag.readers.names import UNITS_PER_SECOND
from edgediag.signals.resample import RATE_TOLERANCE, check_rate
from edgediag.spec.errors import InputError

# Not a bare `rate`: in the MFPT files, that is the shaft speed.
RATE_NAME = (
    r"(?:sampl(?:e|ing)|scan|acquisition|data)[ _]?(?:rate|freq(?:uency|\.)?)|samples[ _]per[ _]sec(?:ond)?"
    r"|sampl(?:ed|ing) at|abtast(?:rate|frequenz)|fs|sr|odr"
)
INTERVAL_NAME = r"sampl(?:e|ing)[ _]?(?:interval|period)|(?:time|x|wf)[ _]?(?:step|incr(?:ement)?)|delta[ _]?[xt]|dt"
HERTZ = r"[km]?(?:hz|hertz|sps|(?:s|sa|samples?) ?(?:/|per) ?s(?:ec(?:ond)?)?)"
UNIT = rf"(?:{HERTZ}|k|{'|'.join(UNITS_PER_SECOND)})\b"
NUMBER = r"\d(?:[\d.,]|[ '\xa0\u202f](?=\d{3}\b))*(?:e[+-]?\d+)?"
# A name with an optional unit, the delimiter before its value, and the rest of the line.
RATE_STATEMENT = re.compile(
    rf"(?<![a-z])(?:{RATE_NAME}|(?P<interval>{INTERVAL_NAME}))[ _(\[]*(?P<unit>{UNIT})?[)\]]?"
    r"(?P<delimiter>[\s:=;,|\"]+)(?P<rest>\+?\d.*)",
    re.IGNORECASE,
)
# A short word that is not the next setting's name is a unit of something else, as in `FS: 5000 mV`.
RATE_VALUE = re.compile(
    rf"\+?(?P<number>{NUMBER})[\s;|\"(\[]*(?:(?P<unit>{UNIT})|(?P<other_unit>[^\W\d]{{1,4}}\b(?!\s*[:=])|%))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class StatedRate:
    rate: float
    origin: str  # identifies the statement in messages
    relative_error: float = 0.0  # the bound on the rounding error
    is_usable: bool = True  # if False, the rate is too coarse to use, but can still contradict another


def parse_rate(text: str, origin: str) -> float:
    """Return `text` in hertz: 12000, 12 000 Hz, 25.6k, 25,6 kHz, 2.56E+04 or 21 kSa/s. `origin` names it in errors."""
    match = re.fullmatch(rf"(\d+(?:[.,]\d+)?(?:e[+-]?\d+)?)({HERTZ}|k|)", re.sub(r"[\s']", "", text.lower()))
    factor = {"k": 1e3, "m": 1e6}.get(match[2][:1], 1.0) if match else 1.0
    if not match or (re.fullmatch(r"\d{1,3}[.,]\d{3}", match[1]) and factor == 1):
        raise InputError(
            f"{origin} gives the rate {text!r}, which is ambiguous or invalid. Write it as in 25600 or 25.6 kHz."
        )
    return check_rate(round(float(match[1].replace(",", ".")) * factor, 6), origin)


def parse_header_rates(line: str, source: object) -> Iterator[StatedRate]:
    """Yield the rates that a header `line` states: none, one, or one per channel."""
    if not (statement := RATE_STATEMENT.search(line.replace("µ", "μ"))):
        return
    rest = statement["rest"]
    if "," in statement["delimiter"] and not statement["delimiter"].endswith('"'):  # the line is comma-separated
        rest = rest.replace(",", ";")
    origin = f"the line {' '.join(line.split())[:60]!r}"
    while (value := RATE_VALUE.match(rest)) and not value["other_unit"]:
        number, unit = value["number"].rstrip(".,"), (value["unit"] or statement["unit"] or "").lower()
        if bool(statement["interval"]) != (unit in UNITS_PER_SECOND) and unit:
            return
        if not statement["interval"]:
            yield StatedRate(parse_rate(number + unit, f"The header of {source}"), origin)
        elif re.fullmatch(r"\d+([.,]\d+)?(e[+-]?\d\d?\d?)?", number, re.IGNORECASE):
            yield from convert_interval_to_rates(
                Decimal(number.replace(",", ".")), origin, UNITS_PER_SECOND.get(unit, 1.0)
            )
        rest = rest[value.end() :]


def convert_interval_to_rates(interval: Decimal, origin: str, units_per_second: float = 1.0) -> list[StatedRate]:
    """Return a list with the rate for the time step `interval`, whose digit count sets the rate's uncertainty.

    The list is empty for a step of 0, or of 1 s or more. Files write 0 or 1 when they have no timing.
    """
    if not interval.is_finite() or not 1e-12 < (seconds := float(interval) / units_per_second) < 1:
        return []
    relative_error = 0.5 / float(interval.scaleb(-int(interval.as_tuple().exponent)))
    # A step of 0.0001 s is meant exactly, but 0.000039 s may be 25,400 Hz or 25,900.
    is_usable = relative_error <= RATE_TOLERANCE or abs(1 / seconds - round(1 / seconds)) < 1e-6
    return [StatedRate(round_rate(1 / seconds, relative_error), origin, relative_error, is_usable)]


def round_rate(rate: float, relative_error: float) -> float:
    """Return `rate` with the fewest digits that `relative_error` allows, so that 41,999.98 Hz becomes 42,000."""
    tolerance = min(relative_error + 1e-9, RATE_TOLERANCE / 2)
    roundings = (float(f"{rate:.{digits}g}") for digits in range(1, 12))
    return next((rounded for rounded in roundings if abs(rounded / rate - 1) <= tolerance), rate)


def reconcile_rates(statements: Sequence[StatedRate], source: object) -> float | None:
    """Return the most precise rate of `statements`, or None if none is usable. Raise InputError if they disagree."""
    if not statements:
        return None
    best = min(statements, key=lambda statement: statement.relative_error)
    for other in statements:
        if abs(best.rate / other.rate - 1) > RATE_TOLERANCE + best.relative_error + other.relative_error:
            raise InputError(
                f"{source} gives two sample rates: {best.rate:g} Hz by {best.origin}, and {other.rate:g} Hz by "
                f"{other.origin}. Correct or remove the one that is wrong."
            )
    return best.rate if best.is_usable else None
