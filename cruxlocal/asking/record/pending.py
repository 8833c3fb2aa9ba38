"""Pending decisions, read from the output of `analyze`, `detect` or `triage`."""

import json
from pathlib import Path

from cruxlocal.core.errors import InputError
from cruxlocal.core.storage import check_format_version
from cruxlocal.inputs.text_files import read_text
from cruxlocal.results.analysis import Analysis
from cruxlocal.results.asking import Detection, Triage
from cruxlocal.results.decisions import PendingDecision
from cruxlocal.results.sides import group_by_stance
from cruxlocal.runs.directory import RunDirectory


def read_pending_decisions(path: Path) -> list[PendingDecision]:
    """Return the pending decisions in a run directory or a JSON result file. Raises InputError for any other path."""
    if path.is_dir():
        return _convert_analysis(RunDirectory(path).load_result())
    try:
        fields = json.loads(read_text(path))
        check_format_version(path, fields["format"])
        if "cruxes" in fields:
            return _convert_analysis(Analysis.model_validate(fields))
        if "questions" in fields:
            return _convert_triage(Triage.model_validate(fields))
        return _convert_detection(Detection.model_validate(fields))
    except ValueError, TypeError, KeyError:
        raise InputError(f"{path} is not a run directory or the --json output of analyze, detect or triage.") from None


def _convert_analysis(analysis: Analysis) -> list[PendingDecision]:
    """Return a yes/no decision for each crux, with one quote from each side as its passage."""
    pending_decisions = []
    for crux in analysis.cruxes:
        passage = "\n".join(
            f"{side.stance}: {next(iter(side.quotes.values()))}"
            for side in group_by_stance(analysis, crux)
            if side.quotes
        )
        pending_decisions.append(
            PendingDecision(question=crux.question, options=["yes", "no"], passage=passage, context=analysis.question)
        )
    return pending_decisions


def _convert_triage(triage: Triage) -> list[PendingDecision]:
    return [
        PendingDecision(
            question=question.question,
            options=list(dict.fromkeys(question.guesses)),
            passage="",
            context=triage.request,
        )
        for question in triage.questions
    ]


def _convert_detection(detection: Detection) -> list[PendingDecision]:
    return [
        PendingDecision(
            question=assumption.question,
            options=assumption.options,
            passage=assumption.passage,
            context=detection.request,
        )
        for assumption in detection.cards
    ]
