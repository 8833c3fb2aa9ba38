"""Stage 8: what a person could check to settle each crux."""

import re
from collections.abc import Sequence

from cruxlocal.analysis.model_calls import GenerateText
from cruxlocal.results.analysis import Crux, Evidence
from cruxlocal.text.prompts import load_template

MAX_EVIDENCE_TOKENS = 96
_GRAMMAR = r"""
start: "Yes if: " CLAUSE "\nNo if: " CLAUSE
CLAUSE: /([^.\n]|\.[0-9]){10,200}/ "."
"""


def add_evidence(question: str, cruxes: Sequence[Crux], generate: GenerateText) -> list[Crux]:
    """Return `cruxes` with their evidence. A reply that was cut off, or copies the worked example, gives none."""
    template = load_template(__package__, "evidence")
    prompts = [template.render_prompt(question=question, crux=crux.question) for crux in cruxes]
    completed_cruxes = []
    for crux, reply in zip(cruxes, generate(prompts, _GRAMMAR, MAX_EVIDENCE_TOKENS), strict=True):
        match = re.fullmatch(r"Yes if: (.*)\nNo if: (.*\.)", reply)
        is_copied = match and any(clause in template.source for clause in match.groups())
        evidence = Evidence(yes=match[1], no=match[2]) if match and not is_copied else None
        completed_cruxes.append(crux.model_copy(update={"evidence": evidence}))
    return completed_cruxes
