"""Chat templates that read the date or insert a system prompt, and what depends on the template."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from scripted import QUESTION, ScriptedModels
from test_probe_api import build_requests, write_rows

import cruxlocal
from cruxlocal.core.progress import Progress, ignore_progress
from cruxlocal.engine.chat import ChatTokenizer
from cruxlocal.engine.checkpoint import Checkpoint
from cruxlocal.models.download import find_local_checkpoint
from cruxlocal.probing.activation_cache import get_or_compute_features
from cruxlocal.probing.reader import Calibrator
from cruxlocal.probing.recipe import load_shipped_recipe
from cruxlocal.text.prompts import Prompt


@pytest.fixture
def model_directory(get_model_directory, tmp_path):
    return shutil.copytree(get_model_directory("llama"), tmp_path / "model")


def add_date_to_template(model_directory):
    path = model_directory / "chat_template.jinja"
    path.write_text('Date: {{ strftime_now("%d %B %Y") }}.' + path.read_text())


def render_prompt(chat, **options):
    return chat.tokenizer.decode(chat.encode_prompts([Prompt(("Hi",))], **options)[0])


def load_models(model_directory):
    return cruxlocal.load(model=model_directory, reranker="generator", precision="float32")


@pytest.mark.parametrize(
    ("as_of", "expected"),
    [(None, "01 January 2026"), ("2031-03-04", "04 March 2031"), ("spring 2031", "spring 2031"), ("May<end>", "May")],
)
def test_template_date_is_as_of_or_fixed(as_of, expected, model_directory):
    add_date_to_template(model_directory)
    assert render_prompt(ChatTokenizer(find_local_checkpoint(str(model_directory))), as_of=as_of).startswith(
        f"Date: {expected}."
    )


def test_sampling_passes_as_of_to_template(model_directory):
    add_date_to_template(model_directory)
    models = ScriptedModels(model_directory)
    cruxlocal.analyze(QUESTION, n=2, as_of="2031-03-04", models=models)
    assert models.count_prompts("Date: 04 March 2031.") == 2


@pytest.mark.real
def test_smollm3_template_has_short_header_and_thinks_only_on_request():
    name = "HuggingFaceTB/SmolLM3-3B"
    snapshot_directory = snapshot_download(name, allow_patterns=["*.json", "*.jinja"], ignore_patterns=["*/*"])
    chat = ChatTokenizer(Checkpoint(name, Path(snapshot_directory)))
    default_prompt, thinking_prompt = render_prompt(chat), render_prompt(chat, thinking=True, as_of="2031-03-04")
    assert "Today Date: 01 January 2026\nReasoning Mode: /no_think" in default_prompt
    assert default_prompt.endswith("assistant\n<think>\n\n</think>\n")
    assert "Today Date: 04 March 2031\nReasoning Mode: /think" in thinking_prompt
    assert thinking_prompt.endswith("assistant\n")
    assert max(len(default_prompt), len(thinking_prompt)) < 300


def test_template_edit_invalidates_probe_file(model_directory, tmp_path):
    rows_path, probe_path = write_rows(tmp_path / "rows.jsonl", build_requests(12)), tmp_path / "probe"
    cruxlocal.probe.fit("ask_or_act", data=rows_path, out=probe_path, models=load_models(model_directory))
    add_date_to_template(model_directory)
    with pytest.raises(cruxlocal.InputError, match="another tokenizer or chat template"):
        cruxlocal.probe.read(probe_path, "Job 1", models=load_models(model_directory))


def test_template_edit_invalidates_cached_probe_and_activations(model_directory):
    def compute_outputs():
        extractor = load_models(model_directory).generator
        activations = get_or_compute_features(
            extractor, load_shipped_recipe("assumes"), [("A text.", "A passage.")], [1], ignore_progress
        )[1]
        return activations.tolist(), Calibrator(extractor, 100, Progress()).get_reader(
            load_shipped_recipe("assumes")
        ).probe.weight.tolist()

    old_activations, old_weights = compute_outputs()
    add_date_to_template(model_directory)
    new_activations, new_weights = compute_outputs()
    assert new_activations != old_activations
    assert new_weights != old_weights
