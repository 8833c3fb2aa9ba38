"""The Cruxes programme's protocol: a probe at layer 24 of Gemma-3-12B, fitted on When2Call's training file and scored
on its test file; then a dial of 8 neurons at layer 28. Other models need other layers."""

from pathlib import Path

import numpy as np
import typer
from rich.console import Console

import cruxlocal
from cruxlocal.cli.console import display_progress
from cruxlocal.core import stats
from cruxlocal.core.progress import ignore_progress
from cruxlocal.probing.activation_cache import get_or_compute_features
from cruxlocal.probing.dataset import read_examples
from cruxlocal.probing.evaluate import build_tfidf_classifier
from cruxlocal.probing.extractors import FeatureExtractor
from cruxlocal.probing.fit import ProbeFitter
from cruxlocal.probing.probe import get_bootstrap_groups, get_validation_groups
from cruxlocal.probing.recipe import load_shipped_recipe
from cruxlocal.render.evaluation import render_measurements

PUBLISHED_RESULTS = "Published: probe .706, own answer .613, TF-IDF .389; dial +.463, random sets +.215, AUROC .54."


def print_published_protocol_scores(extractor: FeatureExtractor, train_path: Path, test_path: Path, layer: int) -> None:
    """Print the test accuracy of a single-layer probe and of TF-IDF, both fitted on `train_path` alone.

    As in the published protocol, the probe uses neither label logits nor tool checks.
    """
    recipe = load_shipped_recipe("ask_or_act")
    train_examples = read_examples([train_path], recipe)
    test_examples = read_examples([test_path], recipe)
    train_inputs = [example.probe_input for example in train_examples]
    test_inputs = [example.probe_input for example in test_examples]
    train_labels = np.array([example.label for example in train_examples])
    test_labels = np.array([example.label for example in test_examples])
    train_features = get_or_compute_features(extractor, recipe, train_inputs, [layer], ignore_progress)
    test_features = get_or_compute_features(extractor, recipe, test_inputs, [layer], ignore_progress)
    probe = ProbeFitter(train_features, train_labels, get_validation_groups(train_examples)).fit_probe([[layer]])
    tfidf_classifier = build_tfidf_classifier().fit(list(map(" ".join, train_inputs)), train_labels)
    predictions = {
        f"layer {layer} alone": (test_features[layer] @ probe.weight + probe.bias).argmax(1),
        "TF-IDF": tfidf_classifier.predict(list(map(" ".join, test_inputs))),
    }
    for name, predicted_labels in predictions.items():
        accuracy = stats.estimate_balanced_accuracy(test_labels, predicted_labels, get_bootstrap_groups(test_examples))
        print(f"As published, {name}: {accuracy}")


def main(
    train: Path,
    test: Path,
    out: Path = Path("build/reproduction"),
    model: str = "google/gemma-3-12b-it",
    layer: int = 24,
    dial_layer: int = 28,
    dial_train: Path | None = None,
    dial_test: Path | None = None,
    dial_rows: int = 256,
) -> None:
    """TRAIN is the preference file, since the SFT file has no act rows. The dial uses both unless given others."""
    out.mkdir(parents=True, exist_ok=True)
    models = cruxlocal.load(model=model)
    with display_progress() as progress:
        cruxlocal.probe.fit("ask_or_act", data=train, layer=layer, out=out / "probe", models=models, progress=progress)
        results = [
            cruxlocal.probe.eval(out / "probe", data=test, html=out / "probe.html", models=models, progress=progress),
            cruxlocal.dial.find(
                data=dial_train or train,
                layer=dial_layer,
                rows=dial_rows,
                out=out / "dial",
                models=models,
                progress=progress,
            ),
            cruxlocal.dial.eval(out / "dial", data=dial_test or test, rows=dial_rows, models=models, progress=progress),
        ]
    for result in results:
        Console().print(render_measurements(result))
    print_published_protocol_scores(models.generator, train, test, layer)
    print(PUBLISHED_RESULTS)


if __name__ == "__main__":
    typer.run(main)
