"""The method and limitations sections of a report, as plain text that each output format escapes."""

from dataclasses import dataclass
from pathlib import PurePath

from cruxlocal.render.numbers import format_count, format_duration, format_percent
from cruxlocal.render.sentences import has_supplied_answers
from cruxlocal.results.analysis import Analysis, ReaderInfo
from cruxlocal.text.sanitize import strip_directories

MAIN_LIMITATION = "Finding cruxes doesn't make a conclusion more accurate."

LIMITATIONS = (
    "Published tests of this method covered binary (yes/no) forecasts only.",
    "Finding cruxes doesn't make a forecast, or any other conclusion, more accurate.",
    "A split shows the model's uncertainty, not the world's. A mistake that every answer shares does not show.",
    "A link between a crux and the conclusions is an association, not a cause.",
)

READER_ACCURACY_NOTE = (
    "Balanced accuracy, with its 95% interval, on model-labelled examples in styles held out from fitting. "
    "Real answers may be harder."
)


@dataclass(frozen=True)
class TextTable:
    """A table of unescaped strings."""

    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    note: str | None = None


def describe_steps(result: Analysis) -> str:
    """A paragraph that describes the method, with this run's counts."""
    answer_count = format_count(len(result.rollouts), "answer")
    if has_supplied_answers(result):
        source = f"This run compared {answer_count} supplied to it."
    else:
        source = f"A local model wrote {answer_count} independently."
    if not result.pairs_compared:
        count = f": {format_count(result.candidates, 'candidate')} in all" if result.candidates else ""
        return f"{source} Questions were proposed from the answers' claims{count}."
    return (
        f"{source} Comparing {format_count(result.pairs_compared, 'pair')} of them gave "
        f"{format_count(result.candidates, 'candidate question')}. Once rewordings were merged, "
        f"{format_count(result.questions_read, 'question')} went to a reader: a small classifier, fitted to the model, "
        f"that tells whether an answer says yes, says no or is silent. A question counts as a crux only when that "
        "reading confirms the split."
    )


def _format_accuracy(reader: ReaderInfo) -> str:
    accuracy = reader.accuracy
    return f"{format_percent(accuracy.value)} ({format_percent(accuracy.low)} to {format_percent(accuracy.high)})"


def build_reader_table(readers: list[ReaderInfo]) -> TextTable:
    rows: list[tuple[str, ...]] = [
        (
            strip_directories(reader.recipe),
            _format_accuracy(reader),
            format_percent(reader.chance),
            f"{reader.examples:,}",
            f"{strip_directories(reader.model)}, {reader.features}",
        )
        for reader in readers
    ]
    header = ("Reader", "Accuracy", "Chance", "Examples", "Reads")
    return TextTable("Readers", header, rows, READER_ACCURACY_NOTE)


def _build_model_table(result: Analysis) -> TextTable:
    rows: list[tuple[str, ...]] = [
        (role, strip_directories(model.name), model.revision, model.precision) for role, model in result.models.items()
    ]
    return TextTable("Models", ("Role", "Model", "Revision", "Precision"), rows)


def _build_settings_table(result: Analysis) -> TextTable:
    rows: list[tuple[str, ...]] = []
    for name, value in result.settings.items():
        if isinstance(value, bool):
            value = "on" if value else "off"
        rows.append((name, "not set" if value is None else strip_directories(str(value))))
    return TextTable("Settings", ("Setting", "Value"), rows)


def _build_cost_table(result: Analysis) -> TextTable:
    cost = result.cost
    rows: list[tuple[str, ...]] = [
        (f"Time: {stage}", format_duration(seconds)) for stage, seconds in cost.seconds.items()
    ]
    if len(rows) > 1:
        rows.append(("Time in all", format_duration(sum(cost.seconds.values()))))
    tokens = {
        "Prompt tokens": cost.prompt_tokens,
        "Tokens computed (shared text once)": cost.computed_tokens,
        "Tokens generated": cost.generated_tokens,
    }
    rows += [(name, f"{count:,}") for name, count in tokens.items() if count]
    return TextTable("Cost", ("Item", "Amount"), rows)


def build_method_tables(result: Analysis) -> list[TextTable]:
    """The reader, model, settings and cost tables, except those that have no rows."""
    tables = (
        build_reader_table(result.readers),
        _build_model_table(result),
        _build_settings_table(result),
        _build_cost_table(result),
    )
    return [table for table in tables if table.rows]


def format_footer(result: Analysis) -> str:
    """The footer of a terminal report: reader accuracy, elapsed time and the main limitation."""
    sentences = []
    if result.readers:
        scores = (
            f"{reader.recipe.replace('_', ' ')} {format_percent(reader.accuracy.value)} ({PurePath(reader.model).name})"
            for reader in result.readers
        )
        sentences.append(f"Reader accuracy: {', '.join(scores)}.")
    if result.cost.seconds:
        sentences.append(f"Took {format_duration(sum(result.cost.seconds.values()))}.")
    return " ".join([*sentences, MAIN_LIMITATION])
