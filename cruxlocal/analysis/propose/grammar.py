"""The form of a proposed question: one yes/no question with no alternatives."""

import re

_AUXILIARY_VERBS = "Is|Are|Was|Were|Will|Would|Should|Can|Could|Does|Do|Did|Has|Have|Must"
_QUESTION_TERMINAL = rf"QUESTION: /({_AUXILIARY_VERBS})( [^\s?]{{1,40}}){{1,24}}\?/ & ~/.* or .*/"

MAX_QUESTION_TOKENS = 48
QUESTION_GRAMMAR = f'start: " " QUESTION\n{_QUESTION_TERMINAL}'

MAX_QUESTION_LIST_TOKENS = 128
QUESTION_LIST_GRAMMAR = f'start: ("- " QUESTION "\\n"){{1,5}}\n{_QUESTION_TERMINAL}'


def parse_questions(reply: str) -> list[str]:
    """Return the complete questions in a reply that was written under one of these grammars."""
    return re.findall(r"^(?:- | ?)(\S.*\?)$", reply, re.MULTILINE)
