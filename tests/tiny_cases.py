"""Four short labelled cases, on which a tiny checkpoint calibrates its answer readers quickly."""

from cruxlocal.readers.cases import LabelledCase, LabelledQuestion

# Under the shipped grammar, a random model reaches the token limit before it completes a question.
SHORT_QUESTION_GRAMMAR = r"start: / Is [a-z]{1,8}\?/"

SITECUSTOMIZE_SOURCE = f"""
from pathlib import Path
from cruxlocal.analysis.propose import grammar
from cruxlocal.readers import cases
cases.CASES_DIRECTORY = Path(__file__).parent
grammar.QUESTION_GRAMMAR = {SHORT_QUESTION_GRAMMAR!r}
"""


def build_case(case_index):
    answers = [
        f"The roof of house {case_index} is sound, says the survey. It is dry. Buy it.",
        f"The roof of house {case_index} is not sound, says the survey. It is damp. Walk away.",
        f"The roof of house {case_index} is sound, as far as I can see. Buy it.",
    ]
    roof_quotes = [[(0, answer.index(".") + 1)] for answer in answers]
    damp_quotes = [[(x.index("It is"), x.rindex(". ") + 1)] if "It is" in x else [] for x in answers]
    verdict_quotes = [(answer.rindex(". ") + 2, len(answer)) for answer in answers]
    conclusions = ["yes", "no", "yes"]
    roof_fields = {"role": "crux", "quotes": roof_quotes, "topic": "K1", "is_decisive": True}
    questions = [
        LabelledQuestion(question="Is the roof sound?", stances=conclusions, **roof_fields),
        LabelledQuestion(question="Does the roof leak?", stances=["no", "yes", "no"], is_proposed=True, **roof_fields),
        LabelledQuestion(
            question="Is it dry?", role="crux", stances=["yes", "no", "silent"], quotes=damp_quotes, topic="K2"
        ),
        LabelledQuestion(
            question="Should we buy?",
            role="main",
            stances=conclusions,
            quotes=[[quote] for quote in verdict_quotes],
            is_proposed=True,
        ),
    ]
    return LabelledCase(
        id=f"tiny-{case_index}",
        author=f"author-{case_index % 2}",
        question="Buy the house?",
        answers=answers,
        conclusions=conclusions,
        outcomes=[1, 0, 1],
        conclusion_quotes=verdict_quotes,
        questions=questions,
    )


CASES = [build_case(case_index) for case_index in range(4)]


def write_cases_directory(directory):
    """Write `CASES`, and a sitecustomize module that selects them and SHORT_QUESTION_GRAMMAR in a subprocess."""
    (directory / "cases.jsonl").write_text("".join(case.model_dump_json() + "\n" for case in CASES))
    (directory / "sitecustomize.py").write_text(SITECUSTOMIZE_SOURCE)
    return directory
