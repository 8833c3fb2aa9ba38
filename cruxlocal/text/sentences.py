"""Splitting text into quotable spans: the sentences of prose, and the runs of added lines of a patch."""

import re
from collections.abc import Iterator
from itertools import pairwise

from cruxlocal.core.types import Span

MAX_SENTENCE_CHARACTERS = 400
MAX_PATCH_SPAN_LINES = 4
MIN_PATCH_DIFF_FRACTION = 0.25
MAX_WRAP_COLUMN = 132
MIN_WRAP_COLUMN = 40

# These never end a sentence.
_TITLES = r"vs|Mr|Mrs|Ms|Dr|Prof|St|Gen|Sen|Gov|cf|e\.g|i\.e|approx|incl|excl|esp|[A-Z]"
# These do not end a sentence when a figure follows.
_FIGURE_PREFIXES = r"Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec|No|Nos|Fig|Art|Sec|Vol|c|ca|est|avg|min|max|pp?|Rs"
_ABBREVIATION = re.compile(rf"(?<![\w°])(?:(?:{_TITLES})\.|(?:{_FIGURE_PREFIXES})\.(?=\s+[\d$€£¥~]))")
_LIST_MARKER = r"(?:[-*+•#>]+|\(?\d{1,2}[.)])[ \t]+"
_LIST_NUMBER = re.compile(r"^[ \t#*]*(?:Step )?\d{1,2}\.", re.MULTILINE)
_TERMINATOR = re.compile(r"[.!?](?=[\"'”’)*]*\s+[^\sa-z])[\"'”’)*]*|[。！？।۔؟]")
_BLOCK_START = re.compile(rf"\s*(?:{_LIST_MARKER}|\||```|\*\*|\\\[|\$\$|$)")
_UNWRAPPED_LINE = re.compile(r"\s*(?:#|\||```|$)|.*[:*]\s*$")
_SPAN = re.compile(
    rf"(?:{_LIST_MARKER})?(\S(?:.{{0,{MAX_SENTENCE_CHARACTERS}}}(?<=\S)(?=\s|$)|.{{0,{MAX_SENTENCE_CHARACTERS}}}))",
    re.DOTALL,
)
_HUNK_HEADER = re.compile(r"^\+\+\+ .*\n@@", re.MULTILINE)
_DIFF_LINE = re.compile(r"^[-+ @].*", re.MULTILINE)
_ADDED_LINES = re.compile(r"(?:^\+(?!\+\+ ).*\w.*(?:\n|\Z))+", re.MULTILINE)


def is_patch(text: str) -> bool:
    """Return whether `text` is a unified diff with at most some explanation, as opposed to prose that quotes one."""
    header = _HUNK_HEADER.search(text)
    diff_length = sum(map(len, _DIFF_LINE.findall(text, header.start()))) if header else 0
    return diff_length > MIN_PATCH_DIFF_FRACTION * len(text)


def split_sentences(text: str) -> list[Span]:
    """Return the sentences and unwrapped lines of `text`, without list markers.

    A sentence longer than `MAX_SENTENCE_CHARACTERS` is returned in several spans.
    """
    non_boundaries = {match.end() for pattern in (_ABBREVIATION, _LIST_NUMBER) for match in pattern.finditer(text)}
    sentence_ends = [match.end() for match in _TERMINATOR.finditer(text) if match.start() + 1 not in non_boundaries]
    boundaries = sorted({0, *sentence_ends, *_find_hard_line_breaks(text), len(text)})
    matches = (match for start, end in pairwise(boundaries) for match in _SPAN.finditer(text, start, end))
    return [Span(start=match.start(1), end=match.end(1)) for match in matches if any(map(str.isalnum, match[1]))]


def split_quotable_spans(text: str) -> list[Span]:
    """Return the spans of an answer that can support a stance, at least one. Of a patch, these are its added lines."""
    added_lines = list(_split_added_lines(text)) if is_patch(text) else []
    return added_lines or split_sentences(text) or [Span(start=0, end=len(text))]


def _find_hard_line_breaks(text: str) -> Iterator[int]:
    """Yield the offset after each line break that is not the result of word wrapping."""
    lines = text.split("\n")
    wrap_column = max(map(len, lines))
    offset = 0
    for line, next_line in pairwise(lines):
        offset += len(line) + 1
        if _UNWRAPPED_LINE.match(line) or _BLOCK_START.match(next_line):
            yield offset
            continue
        next_word = next_line.split()[0]
        # In a proportional font, full lines differ in length by up to a fifth.
        is_full = MIN_WRAP_COLUMN <= wrap_column <= MAX_WRAP_COLUMN and len(line + next_word) >= 0.8 * wrap_column
        if not (next_word[0].islower() or is_full):
            yield offset


def _split_added_lines(patch: str) -> Iterator[Span]:
    for run in _ADDED_LINES.finditer(patch):
        start = run.start()
        lines = run[0].splitlines(keepends=True)
        for first_line in range(0, len(lines), MAX_PATCH_SPAN_LINES):
            chunk = "".join(lines[first_line : first_line + MAX_PATCH_SPAN_LINES])
            yield Span(start=start, end=start + len(chunk.rstrip()))
            start += len(chunk)
