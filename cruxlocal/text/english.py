"""Lexical heuristics for English: negation, numbers, proper nouns and content words."""

import re

from cruxlocal.text.units import MULTIPLIERS

_NEGATION = re.compile(r"\b(?:not|no|never|without|cannot|neither|fail(?:s|ed)? to|unlikely|unable)\b|n['’]t\b", re.I)
_STOP_WORDS = frozenset(
    "a an the is are was were be been will would should can could do does did has have had of to in on at for by with "  # noqa: SIM905
    "from and or that this it its as than there i we you my our your s".split()
)
_STEM_LENGTH = 5

_TWO_TO_NINETEEN = (
    "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen "
    "nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {
    **{word: value for value, word in enumerate(_TWO_TO_NINETEEN.split(), 2)},
    **{word: 10 * value for value, word in enumerate(_TENS.split(), 2)},
}
# Matches "$5M". Without a currency sign, the letter may be a unit.
_ABBREVIATED_AMOUNT = re.compile(r"([$€£]\d[\d,.]*) ?([mb])\b(?!&)", re.I)
_NUMBER_AND_SUFFIX = re.compile(r"((?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?) ?([a-z]*)")


def is_negative(question: str) -> bool:
    """Return whether `question` has an odd number of negation words."""
    return len(_NEGATION.findall(question)) % 2 == 1


def has_conflicting_details(first: str, second: str) -> bool:
    """Return whether each text has a number, or each a proper noun, that the other lacks: 5% and 7%, May and June."""
    first_numbers = _extract_numbers(first)
    second_numbers = _extract_numbers(second)
    if first_numbers - second_numbers and second_numbers - first_numbers:
        return True
    return _has_unshared_proper_noun(first, second) and _has_unshared_proper_noun(second, first)


def _extract_numbers(text: str) -> set[float]:
    """Return the values of the numbers in `text`, such as "1,200", "six" and "$1.5M"."""
    text = _ABBREVIATED_AMOUNT.sub(r"\1 \2illion", text).lower()
    text = re.sub(r"[a-z]+", lambda word: str(_NUMBER_WORDS.get(word[0], word[0])), text)
    return {
        round(float(digits.replace(",", "")) * MULTIPLIERS.get(suffix, 1), 9)
        for digits, suffix in _NUMBER_AND_SUFFIX.findall(text)
    }


def _has_unshared_proper_noun(text: str, other_text: str) -> bool:
    """Return whether a capitalised word of `text` after the first is neither in `other_text` nor an acronym of it."""
    words = re.findall(r"\w+", text.replace(".", ""))
    other_words = re.findall(r"\w+", other_text.replace(".", ""))
    shared_words = {word.lower().rstrip("s") for word in other_words} | {"i"}
    initials = "".join(word[0] for word in other_words[1:] if word[0].isupper())
    return any(
        word[0].isupper() and word.lower().rstrip("s") not in shared_words and not (len(word) > 1 and word in initials)
        for word in words[1:]
    )


def compute_word_overlap(first: str, second: str) -> float:
    """Return the Jaccard index of the two texts' word stems."""
    first_stems = _extract_stems(first)
    second_stems = _extract_stems(second)
    return len(first_stems & second_stems) / max(1, len(first_stems | second_stems))


def _extract_stems(text: str) -> set[str]:
    return {word[:_STEM_LENGTH] for word in re.findall(r"\w+", text.lower())}


def extract_content_stems(text: str) -> set[str]:
    """Return the stems of the words in `text` that are not stop words."""
    return {word[:_STEM_LENGTH] for word in _list_content_words(text)}


def remove_stop_words(text: str) -> str:
    """Return the lowercase content words of `text`, or "_" if it has none, since vectorisers reject empty input."""
    return " ".join(_list_content_words(text)) or "_"


def _list_content_words(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+", text.lower()) if word not in _STOP_WORDS]
