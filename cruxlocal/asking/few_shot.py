"""Detection of generated text that copies a prompt's few-shot examples."""

from cruxlocal.text.prompts import Prompt


def is_example_copy(text: str, prompt: Prompt) -> bool:
    """Return whether `text` equals an example reply in `prompt`, or one line of one, ignoring case and whitespace."""
    example_replies = prompt.turns[1::2]
    example_lines = [line for reply in example_replies for line in reply.splitlines()]
    return _normalize_text(text) in map(_normalize_text, [*example_replies, *example_lines])


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())
