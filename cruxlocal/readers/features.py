"""The generator's activations for an answer's sentences, and for a question asked of that answer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from cruxlocal.core.progress import ProgressCallback
from cruxlocal.engine.chat import ChatTokenizer
from cruxlocal.engine.spans import NO_SPAN, SpannedPrompt
from cruxlocal.probing.extractors import ChatExtractor
from cruxlocal.readers.cases import LabelledCase
from cruxlocal.text.prompts import Prompt, load_template
from cruxlocal.text.sentences import split_quotable_spans

type Float32Array = NDArray[np.float32]

# Fractions of the generator's depth. Nothing past the last is computed. On SmolLM3-3B, shallow layers compare topics
# best, and stance accuracy stops rising near two thirds.
EMBEDDING_DEPTH = 12 / 36
STANCE_DEPTHS = (20 / 36, 22 / 36, 24 / 36)


@dataclass(frozen=True)
class SentenceFeatures:
    """The mean hidden states of each quotable span of one answer, each as [spans, hidden]."""

    embeddings: Float32Array
    hidden_states: Float32Array


@dataclass(frozen=True)
class CellFeatures:
    """The activations for one cell: a question asked of one answer."""

    hidden_states: Float32Array  # [stance layers * hidden], at the last token
    attention: Float32Array  # [spans, 2 * layers * heads]: the square root of each span's share, centred over spans


@dataclass(frozen=True)
class CaseFeatures:
    case: LabelledCase
    sentences: Sequence[SentenceFeatures]  # per answer
    cells: Sequence[Sequence[CellFeatures]]  # per question, then per answer


def encode_answer(chat: ChatTokenizer, main_question: str, text: str) -> SpannedPrompt:
    """Return the stance prompt for `text` up to where a question begins, with each token's span."""
    template = load_template(__package__, "stance")
    # The tokens around the answer are those that two different one-character answers have in common.
    placeholders = [template.render_prompt(main_question=main_question, text=letter, question="") for letter in "xy"]
    first, second = chat.encode_prompts([Prompt(prompt.turns) for prompt in placeholders])
    head = _find_common_prefix(first, second)
    if head[-1:] == chat.encode_text(" "):  # `body` begins with this space
        head.pop()
    tail = _find_common_prefix(first[::-1], second[::-1])[::-1]
    body, token_ends = chat.encode_with_offsets(" " + text.replace("\xa0", " ").strip())
    spans = split_quotable_spans(text)
    last_characters = np.array(token_ends) - 2 + len(text) - len(text.lstrip())
    first_characters = np.minimum(np.append(-1, last_characters[:-1] + 1), last_characters)
    span_indices = np.full(len(head) + len(body) + len(tail), NO_SPAN)
    for index, span in enumerate(spans):
        overlaps = (last_characters >= span.start) & (first_characters < span.end)
        span_indices[len(head) + np.flatnonzero(overlaps)] = index
    return SpannedPrompt([*head, *body, *tail], span_indices, len(spans))


def _find_common_prefix(first: list[int], second: list[int]) -> list[int]:
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def encode_question(chat: ChatTokenizer, question: str) -> list[int]:
    """Return the tokens that follow `encode_answer`'s to ask `question`."""
    prompt = load_template(__package__, "stance").render_prompt(main_question="", text="", question=question)
    return chat.encode_text(prompt.lead)


class AnswerEncoder:
    """Reads features from the answers to one main question."""

    def __init__(self, generator: ChatExtractor, main_question: str) -> None:
        self._generator = generator
        self._main_question = main_question
        self._prompts: dict[str, SpannedPrompt] = {}

    @cached_property
    def _layers(self) -> list[int]:
        return [max(1, round(depth * self._generator.layer_count)) for depth in (EMBEDDING_DEPTH, *STANCE_DEPTHS)]

    @contextmanager
    def cache_answers(self, texts: Sequence[str]) -> Iterator[None]:
        """Keep the KV cache of `texts` within this context, so that a question costs only its own tokens."""
        prompts = [self._get_prompt(text).token_ids for text in texts]
        with self._generator.acquire_engine() as engine, engine.enable_prefix_caching(prompts):
            yield

    def read_sentences(self, texts: Sequence[str], progress_callback: ProgressCallback) -> list[SentenceFeatures]:
        """Return the features of each text's sentences."""
        prompts = [self._get_prompt(text) for text in texts]
        with self._generator.acquire_engine() as engine:
            states = engine.read_span_states(prompts, self._layers, progress_callback)
        return [SentenceFeatures(text_states[:, 0], text_states[:, 1]) for text_states in states]

    def read_cells(self, cells: Sequence[tuple[str, str]], progress_callback: ProgressCallback) -> list[CellFeatures]:
        """Return the features of each (answer text, question) pair."""
        prompts = []
        for text, question in cells:
            answer = self._get_prompt(text)
            token_ids = [*answer.token_ids, *encode_question(self._generator.chat, question)]
            prompts.append(SpannedPrompt(token_ids, answer.span_indices, answer.span_count))
        with self._generator.acquire_engine() as engine:
            states, attention = engine.read_span_attention(prompts, self._layers, progress_callback)
        return [
            CellFeatures(cell_states[1:].ravel(), normalize_attention(cell_attention))
            for cell_states, cell_attention in zip(states, attention, strict=True)
        ]

    def _get_prompt(self, text: str) -> SpannedPrompt:
        if text not in self._prompts:
            self._prompts[text] = encode_answer(self._generator.chat, self._main_question, text)
        return self._prompts[text]


def normalize_attention(attention: Float32Array) -> Float32Array:
    """Return `CellFeatures.attention` from attention weights summed by span, [spans, ...]."""
    weights = attention.reshape(len(attention), -1)
    roots = np.sqrt(weights / np.maximum(weights.sum(axis=0), np.finfo(np.float32).tiny))
    return np.asarray(roots - roots.mean(axis=0), np.float32)
