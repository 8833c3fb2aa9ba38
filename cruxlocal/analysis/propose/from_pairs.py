"""The paper's method: the model compares every pair of answers in words, in both orders."""

from collections.abc import Sequence
from itertools import permutations

from cruxlocal.analysis.answers import Answer
from cruxlocal.analysis.merge import merge_questions
from cruxlocal.analysis.model_calls import GenerateText
from cruxlocal.analysis.propose.grammar import MAX_QUESTION_LIST_TOKENS, QUESTION_LIST_GRAMMAR, parse_questions
from cruxlocal.core.settings import MatchLevel
from cruxlocal.models.pair_scorer import PairScorer
from cruxlocal.text.prompts import Prompt, load_template


def propose_from_pairs(
    question: str, answers: Sequence[Answer], generate: GenerateText, match: MatchLevel, pair_scorer: PairScorer
) -> dict[str, list[str]]:
    """Return each merged question with all its wordings, the most often proposed first."""
    prompts = [build_pair_prompt(question, first.text, second.text) for first, second in permutations(answers, 2)]
    replies = generate(prompts, QUESTION_LIST_GRAMMAR, MAX_QUESTION_LIST_TOKENS)
    candidates = [candidate for reply in replies for candidate in parse_questions(reply)]
    groups = merge_questions(candidates, match, pair_scorer)
    # Among equally frequent questions the earlier proposal wins, so that the alphabet decides nothing.
    groups.sort(key=lambda group: (-len(group.members), group.members[0].index))
    return {group.question: [candidates[member.index] for member in group.members] for group in groups}


def build_pair_prompt(question: str, first_answer: str, second_answer: str) -> Prompt:
    return load_template(__package__, "from_pairs").render_prompt(question=question, a=first_answer, b=second_answer)
