"""Figures with units, in the one form in which the model is made to write them."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

CALENDAR_YEAR = "calendar year"

_CALENDAR_YEAR_PREFIX = "the year "
_NUMBER_PATTERN = r"[0-9]{1,18}(,[0-9]{3}){0,6}(\.[0-9]{1,9})?"
QUANTITY_PATTERN = (
    rf"{_CALENDAR_YEAR_PREFIX}[0-9]{{1,4}}|-?[$€£¥]?{_NUMBER_PATTERN}%?( [A-Za-z°][A-Za-z\/²³]{{0,19}}){{0,4}}"
)
"""What `parse_quantity` accepts, as a regular expression for a Lark grammar."""

MULTIPLIERS = {"hundred": 100, "thousand": 1e3, "k": 1e3, "million": 1e6, "billion": 1e9, "bn": 1e9, "trillion": 1e12}
_SECONDS_PER_DAY = 86_400
_SECONDS_PER_YEAR = 365.25 * _SECONDS_PER_DAY

# Each group lists the units of one dimension, with their size in a common base. Names are singular and lower case.
_UNIT_GROUPS: list[dict[tuple[str, ...], float]] = [
    {
        ("second", "s", "sec"): 1,
        ("minute", "min"): 60,
        ("hour", "h", "hr"): 3600,
        ("day",): _SECONDS_PER_DAY,
        ("week",): 7 * _SECONDS_PER_DAY,
        ("month",): _SECONDS_PER_YEAR / 12,
        ("year", "yr"): _SECONDS_PER_YEAR,
    },
    {
        ("mm", "millimetre", "millimeter"): 1e-3,
        ("cm", "centimetre", "centimeter"): 1e-2,
        ("m", "metre", "meter"): 1,
        ("km", "kilometre", "kilometer"): 1e3,
        ("foot", "feet", "ft"): 0.3048,
        ("mile",): 1609.344,
    },
    {("g", "gram"): 1e-3, ("kg", "kilogram"): 1, ("tonne", "t"): 1e3, ("lb",): 0.453_592_37},
    {("ml", "millilitre", "milliliter"): 1e-3, ("litre", "liter", "l"): 1},
    {("kwh",): 1, ("mwh",): 1e3, ("gwh",): 1e6, ("twh",): 1e9},
    {("$", "dollar", "usd"): 1},
    {("€", "euro", "eur"): 1},
    {("%", "percent"): 1},
    {("°c", "celsius"): 1},
    {("°f", "fahrenheit"): 1},
]
_UNITS = {
    name: (names[0], dimension, size)
    for dimension, group in enumerate(_UNIT_GROUPS)
    for names, size in group.items()
    for name in names
}


class Quantity(NamedTuple):
    """`unit` is empty for a count, or for an unknown unit. A rate, such as "$ per month", is never converted."""

    value: float
    unit: str


def parse_quantity(text: str) -> Quantity:
    """Return the figure and unit of `text`, which matches QUANTITY_PATTERN."""
    if text.startswith(_CALENDAR_YEAR_PREFIX):
        return Quantity(float(text.removeprefix(_CALENDAR_YEAR_PREFIX)), CALENDAR_YEAR)
    figure, *words = text.lower().replace("/", " per ").replace(" per cent", " percent").split()
    value = float(re.sub(r"[^-\d.]", "", figure))
    if words and words[0] in MULTIPLIERS:
        value *= MULTIPLIERS[words.pop(0)]
    symbol = re.search("[$€£¥%]", figure)
    unit = symbol[0] if symbol else _find_unit(words[0]) if words else ""
    denominator = next((_find_unit(word) for before, word in pairwise(words) if before in ("per", "a", "an")), "")
    return Quantity(value, f"{unit} per {denominator}".strip() if denominator else unit)


def _find_unit(word: str) -> str:
    """Return the standard name of the unit that `word` names, or "" if it is not a known one."""
    names = word, word.removesuffix("s") if len(word) > 2 else word
    return next((_UNITS[name][0] for name in names if name in _UNITS), "")


def convert_to_common_unit(quantities: Sequence[Quantity | None]) -> list[Quantity | None]:
    """Return `quantities`, with those of the commonest unit's dimension converted to that unit."""
    unit_counts = Counter(quantity.unit for quantity in quantities if quantity and quantity.unit in _UNITS)
    if not unit_counts:
        return list(quantities)
    common_unit, common_dimension, common_size = _UNITS[unit_counts.most_common(1)[0][0]]

    def convert_quantity(quantity: Quantity) -> Quantity:
        _, dimension, size = _UNITS.get(quantity.unit, ("", None, 1))
        if dimension != common_dimension:
            return quantity
        return Quantity(float(f"{quantity.value * size / common_size:.12g}"), common_unit)

    return [quantity and convert_quantity(quantity) for quantity in quantities]
