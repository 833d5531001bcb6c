"""Classifies a column by its name: a time, a measured quantity, or a reading that is not a signal."""

import re

UNITS_PER_SECOND = {
    **dict.fromkeys(("h", "hr", "hours"), 1 / 3600),
    **dict.fromkeys(("min", "minutes"), 1 / 60),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e3),
    **dict.fromkeys(("us", "μs", "usec", "micros", "microseconds"), 1e6),
    **dict.fromkeys(("ns", "nsec", "nanos", "nanoseconds"), 1e9),
}
BRACKETED_UNIT = re.compile(r"[(\[][^(\[]*[)\]]\s*$")
TIME_NAME = re.compile(
    r"((elapsed|relative|absolute|unix|epoch|sample) )?"
    r"(t|ts|times?|time ?stamps?|date ?time|elapsed|epoch|zeit|seconds|millis|micros|x value)"
    rf"( in)?( ({'|'.join(UNITS_PER_SECOND)}|utc))?"
)
# Matched at the end of a name: `motor speed` is a speed, and `high speed shaft` is a sensor location.
CLIMATE_NAME = re.compile(r"(.* )?(temp|temperature?|humidity)( (deg )?([cfk]|celsius))?")
SPEED_NAME = re.compile(r"(.* )?(speed|rpm|drehzahl)( hz)?|rpm .*")
ACCELERATION_UNIT = re.compile(r"[(\[](m?g|m/s\^?[2²])[)\]]\s*$")
METADATA_NAME = re.compile(r"label|class|index|unnamed: 0|counter|sample( (no\.?|number|index))?")
QUANTITY_PATTERNS = {
    "vibration": re.compile(r"\b(vib|vibration|acc(el)?[xyz]?|acceleration|accelerometer|beschleunigung)\b|^a[xyz]\b"),
    "acoustic": re.compile(r"\b(acoustic|mic|microphone|sound|audio|mikrofon|schall)\b"),
    **{word: re.compile(rf"\b{word}\b") for word in ("current", "torque", "force", "pressure")},
    "load": re.compile(r"^(motor )?load( \w{1,3})?$"),
    "tachometer": re.compile(r"\b(tacho?|tachometer|keyphasor)\b"),
}


def normalize_column_name(name: str) -> str:
    """Return `name` without its unit, case-folded, with single spaces between words."""
    return " ".join(BRACKETED_UNIT.sub("", name).replace("_", " ").casefold().split())


def split_words(name: str) -> list[str]:
    """Return the case-folded words of `name`: `MotorSpeed_2 (rpm)` gives motor, speed and rpm."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def is_time(name: str) -> bool:
    is_temperature = is_slow_reading(name) or re.fullmatch(r"ts? ?\d+", normalize_column_name(name))  # `T (°C)`, `T1`
    return bool(TIME_NAME.fullmatch(_to_phrase(name))) and not is_temperature


def is_slow_reading(name: str) -> bool:
    """Return whether `name` or its unit denotes a temperature, humidity or speed. `vibration speed` does not."""
    if re.search(r"°[CF]", name, re.IGNORECASE) or CLIMATE_NAME.fullmatch(_to_phrase(name)):
        return True
    is_speed = re.search(r"[(\[](rpm|1/min)", name, re.IGNORECASE) or SPEED_NAME.fullmatch(_to_phrase(name))
    return bool(is_speed) and not infer_quantity(name)


def is_signal(name: str) -> bool:
    return not is_slow_reading(name) and not METADATA_NAME.fullmatch(normalize_column_name(name))


def infer_quantity(name: str) -> str | None:
    """Return the key of `QUANTITY_PATTERNS` that `name`, or else its unit, denotes, or None."""
    phrase = " ".join(split_words(name))
    unit_quantity = "vibration" if ACCELERATION_UNIT.search(name) else None
    return next(
        (candidate for candidate, pattern in QUANTITY_PATTERNS.items() if pattern.search(phrase)), unit_quantity
    )


def _to_phrase(name: str) -> str:
    return " ".join(split_words(BRACKETED_UNIT.sub("", name)))
