"""Scoring analyses of cases whose cruxes are known."""

from collections import defaultdict
from collections.abc import Sequence

from cruxlocal.core.types import FrozenModel, Span
from cruxlocal.inputs.text_files import read_lines
from cruxlocal.probing.recipe import DATA_DIRECTORY
from cruxlocal.results.analysis import Analysis, Crux, Stance
from cruxlocal.results.diagnostics import HitCount

CASES_DIRECTORY = DATA_DIRECTORY / "probes" / "planted"
MIN_STANCE_AGREEMENT = 0.75
_NEGATED_STANCES: dict[Stance, Stance] = {"yes": "no", "no": "yes", "silent": "silent"}


class PlantedCrux(FrozenModel):
    question: str
    keywords: list[str]
    stances: list[Stance]
    quotes: list[str | None]
    decisive: bool


class SyntheticCase(FrozenModel):
    id: str
    question: str
    answers: list[str]
    conclusions: list[str | None]
    cruxes: list[PlantedCrux]


def _compare_stances(actual: Sequence[Stance], expected: Sequence[Stance]) -> list[bool]:
    return [first == second for first, second in zip(actual, expected, strict=True)]


def load_shipped_cases() -> list[SyntheticCase]:
    return [SyntheticCase.model_validate_json(line) for line in read_lines(CASES_DIRECTORY / "cases.jsonl")]


def align_stances(crux: Crux, planted: PlantedCrux) -> list[Stance]:
    """Return the stances of `crux`, negated if they then agree with more of those of `planted`."""
    negated_stances = [_NEGATED_STANCES[stance] for stance in crux.stances]
    return max(crux.stances, negated_stances, key=lambda stances: sum(_compare_stances(stances, planted.stances)))


def check_quotes(crux: Crux, planted: PlantedCrux, answers: Sequence[str]) -> list[bool]:
    """Return, for each answer with a planted quote, whether the quote of `crux` overlaps it."""
    triples = zip(crux.quotes, planted.quotes, answers, strict=True)
    return [_overlaps_quote(span, quote, answer) for span, quote, answer in triples if quote]


def _overlaps_quote(span: Span | None, quote: str, answer: str) -> bool:
    quote_start = answer.index(quote)
    return span is not None and span.start < quote_start + len(quote) and quote_start < span.end


def compute_match_score(crux: Crux, planted: PlantedCrux, answers: Sequence[str]) -> float:
    """Return the share of the non-silent stances of `planted` that `crux` reproduces, or 0 if it is no match.

    A match has a keyword, an overlapping quote, a correct stance on each side, and MIN_STANCE_AGREEMENT overall.
    """
    has_keyword = any(keyword.lower() in crux.question.lower() for keyword in planted.keywords)
    if not (has_keyword and any(check_quotes(crux, planted, answers))):
        return 0
    stance_pairs = zip(align_stances(crux, planted), planted.stances, strict=True)
    correct_stances = [expected for actual, expected in stance_pairs if actual == expected != "silent"]
    if set(correct_stances) != {"yes", "no"}:
        return 0
    agreement = len(correct_stances) / sum(stance != "silent" for stance in planted.stances)
    return agreement if agreement >= MIN_STANCE_AGREEMENT else 0


def match_cruxes(case: SyntheticCase, cruxes: Sequence[Crux]) -> dict[int, PlantedCrux]:
    """Return the matched planted cruxes by index into `cruxes`. Each is matched once, by its highest-ranked match."""
    unmatched = list(case.cruxes)
    matches = {}
    for rank, crux in enumerate(cruxes):
        scores = [compute_match_score(crux, planted, case.answers) for planted in unmatched]
        if any(scores):
            matches[rank] = unmatched.pop(scores.index(max(scores)))
    return matches


def score_cases(cases: Sequence[SyntheticCase], results: Sequence[Analysis]) -> dict[str, HitCount]:
    """Return each metric's hit count. Stances and quotes are scored on matched cruxes only."""
    outcomes: dict[str, list[bool]] = defaultdict(list)
    for case, result in zip(cases, results, strict=True):
        matches = match_cruxes(case, result.cruxes)
        for rank, planted in matches.items():
            stances = align_stances(result.cruxes[rank], planted)
            outcomes["stances right"] += _compare_stances(stances, planted.stances)
            outcomes["quotes right"] += check_quotes(result.cruxes[rank], planted, case.answers)
        outcomes["planted cruxes found"] += [planted in matches.values() for planted in case.cruxes]
        outcomes["reported cruxes right"] += [rank in matches for rank in range(len(result.cruxes))]
        outcomes["conclusions right"] += [
            rollout.conclusion == expected for rollout, expected in zip(result.rollouts, case.conclusions, strict=True)
        ]
        if any(planted.decisive for planted in case.cruxes):
            outcomes["deciding crux first"].append(0 in matches and matches[0].decisive)
        if not case.cruxes:
            outcomes["agreeing cases with no crux"].append(not result.cruxes)
    return {name: HitCount(hits=sum(values), total=len(values)) for name, values in sorted(outcomes.items()) if values}
