"""Stage 1: what kind of answer the question calls for."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_lowercase

from cruxlocal.analysis.model_calls import LINE_END, GenerateText
from cruxlocal.core.errors import InputError
from cruxlocal.inputs.task import Task
from cruxlocal.results.analysis import QuestionKind
from cruxlocal.text.prompts import load_template
from cruxlocal.text.sentences import is_patch

MAX_OPTION_LIST_TOKENS = 256
_OPTION_LETTER = re.compile(r"(?:^|\s)\(?([A-Za-z])[).]\s+")
_KINDS_BY_LABEL: dict[str, QuestionKind] = {
    "yes_no": "yes-no",
    "forecast": "yes-no",
    "choice": "choice",
    "number": "number",
    "open": "open",
}


@dataclass(frozen=True)
class AnswerFormat:
    """A forecast is a yes-no question whose answers give a probability."""

    kind: QuestionKind
    options: tuple[str, ...] = ()
    is_forecast: bool = False


def read_answer_format(task: Task, classify_question: Callable[[str], str], generate: GenerateText) -> AnswerFormat:
    """Return the format that `task` names, or else the one that the model reads from its question."""
    if task.options:
        return AnswerFormat("choice", task.options)
    if not task.kind and 2 * sum(map(is_patch, task.answers)) > len(task.answers):
        return AnswerFormat("patch")
    label = classify_question(task.question) if task.kind in (None, "yes-no") else ""
    kind = task.kind or _KINDS_BY_LABEL[label]
    if kind != "choice":
        return AnswerFormat(kind, is_forecast=kind == "yes-no" and (label == "forecast" or bool(task.criteria)))
    if lettered_options := parse_lettered_options(task.question):
        return AnswerFormat("choice", lettered_options)
    prompt = load_template(__package__, "options").render_prompt(question=task.question)
    [reply] = generate([prompt], build_option_list_grammar(task.question), MAX_OPTION_LIST_TOKENS)
    options = tuple(dict.fromkeys(filter(None, (option.strip(" ,;.?\n") for option in reply.split("|")))))
    if len(options) > 1 and options != ("yes", "no"):
        return AnswerFormat("choice", options)
    if task.kind:
        raise InputError("--kind is choice, but the question names no alternatives. Give each with --option.")
    return AnswerFormat("yes-no")  # One alternative, as in "Should we replace it rather than repair it?"


def parse_lettered_options(question: str) -> tuple[str, ...]:
    """Return the options that `question` lists as (a), (b), (c) or A. B. C., or none."""
    _, *parts = _OPTION_LETTER.split(question)
    letters = "".join(parts[::2]).lower()
    if len(letters) < 2 or not ascii_lowercase.startswith(letters):
        return ()
    return tuple(option.strip().removesuffix(" or").rstrip(",;? ") for option in parts[1::2])


def build_option_list_grammar(question: str) -> str:
    """Return a grammar for "yes | no", or for two or more options that are each a run of the question's own words."""
    chunks = re.findall(r" ?\w+| ?[^\w ]", " " + " ".join(question.split()))
    return rf"""
start: (" yes | no" | OPTION (" |" OPTION){{1,11}}) {LINE_END}?
EXCERPT: %regex {json.dumps({"substring_chunks": chunks})}
OPTION: EXCERPT & / [^|?]{{1,200}}/ & ~/.* or( .*)?/
"""
