"""Stage 6: every answer's reading of every candidate question."""

from collections.abc import Callable, Sequence

from cruxlocal.analysis.answers import Answer
from cruxlocal.readers.heads import CellReading
from cruxlocal.readers.rows import Row, SentenceIndex


def read_rows(
    questions: Sequence[str],
    answers: Sequence[Answer],
    sentences: SentenceIndex,
    read_cells: Callable[[Sequence[tuple[str, str]]], list[CellReading]],
) -> list[Row]:
    """Return one row per question. Cells are read answer by answer, so that each answer's KV cache is shared."""
    cells = read_cells([(answer.text, question) for answer in answers for question in questions])
    return [Row(question, cells[index :: len(questions)], sentences) for index, question in enumerate(questions)]
