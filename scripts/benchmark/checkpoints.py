"""Checkpoints with random weights at a real model's shape, for measurements that need no download."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
DEFAULT_SHAPES = Path(__file__).with_name("shapes.json")

_SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def write_random_checkpoint(shapes: Path, name: str, directory: Path) -> Path:
    """Write a model with the config `models[name].text_config` of the JSON file `shapes`, unless `directory` has it."""
    if (directory / "tokenizer.json").exists():
        return directory
    logging.disable_progress_bar()
    tokenizer = _train_tokenizer()
    config = AutoConfig.for_model(**json.loads(shapes.read_bytes())["models"][name]["text_config"])
    config.bos_token_id = config.pad_token_id = None
    config.eos_token_id = tokenizer.eos_token_id
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # A logit of zero is never in the top k, so every sampled token decodes to text and no reply stops early.
    output_weights = model.get_output_embeddings().weight.data
    output_weights[len(tokenizer) :] = 0
    output_weights[: len(_SPECIAL_TOKENS)] = 0
    model.save_pretrained(directory, max_shard_size="4GB")
    tokenizer.save_pretrained(directory)
    return directory


def _train_tokenizer() -> PreTrainedTokenizerFast:
    """Train a byte-level BPE on the repository's prompts, examples and docs, so that token counts are realistic."""
    backend_tokenizer = Tokenizer(models.BPE())
    backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend_tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=_SPECIAL_TOKENS, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    patterns = ("probes/**/*.jsonl", "probes/**/*.jinja", "cruxlocal/**/*.jinja", "docs/*.md")
    backend_tokenizer.train(
        [str(path) for pattern in patterns for path in sorted(REPOSITORY_ROOT.glob(pattern))], trainer
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend_tokenizer, eos_token="<|im_end|>", chat_template=_CHAT_TEMPLATE
    )
