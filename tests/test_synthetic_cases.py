"""The rule that matches reported cruxes to planted ones."""

import pytest

from cruxlocal.core.types import Span
from cruxlocal.inputs.text_files import read_lines
from cruxlocal.results.analysis import Crux
from cruxlocal.studies.synthetic_cases import CASES_DIRECTORY, PlantedCrux, SyntheticCase, match_cruxes

STANCES = {"y": "yes", "n": "no", "-": "silent"}
QUOTE = Span(start=0, end=9)
PLANTED = PlantedCrux(
    question="Is the roof sound?",
    keywords=["Roof"],
    stances=[STANCES[letter] for letter in "yyyn--"],
    quotes=["The roof."] * 4 + [None] * 2,
    decisive=True,
)
CASE = SyntheticCase(id="a", question="Buy?", answers=["The roof. The price."] * 6, conclusions=[], cruxes=[PLANTED])


@pytest.mark.parametrize(
    ("question", "stances", "quote", "is_match"),
    [
        ("Is the roof sound?", "yyyn--", QUOTE, True),
        ("Does the roof leak?", "nnny--", QUOTE, True),
        ("Is the roof sound?", "yy-n--", QUOTE, True),
        ("Is the roof sound?", "y--n--", QUOTE, False),
        ("Is the roof sound?", "yyy---", QUOTE, False),
        ("Is the price fair?", "yyyn--", QUOTE, False),
        ("Is the roof sound?", "yyyn--", Span(start=9, end=20), False),
        ("Is the roof sound?", "yyyn--", None, False),
    ],
)
def test_match_needs_keyword_quote_and_stances_and_counts_once(question, stances, quote, is_match):
    crux = Crux(question=question, stances=[STANCES[letter] for letter in stances], quotes=[quote] * 6, split_pairs=1)
    assert match_cruxes(CASE, [crux, crux]) == ({0: PLANTED} if is_match else {})


@pytest.mark.parametrize("file_name", ["cases.jsonl", "agreeing.jsonl"])
def test_shipped_labels_match_themselves(file_name):
    for case in map(SyntheticCase.model_validate_json, read_lines(CASES_DIRECTORY / file_name)):
        quotes = [Span(start=0, end=len(answer)) for answer in case.answers]
        cruxes = [Crux(question=x.question, stances=x.stances, quotes=quotes, split_pairs=1) for x in case.cruxes]
        assert len(case.conclusions) == len(case.answers)
        assert list(match_cruxes(case, cruxes).values()) == case.cruxes, case.id
