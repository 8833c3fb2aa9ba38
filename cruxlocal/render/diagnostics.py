"""Terminal output of `doctor` and `pull`."""

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.text import Text

from cruxlocal.render.terminal import build_safe_text, render_readers
from cruxlocal.results.diagnostics import Checkup, PullResult


def render_checkup(checkup: Checkup) -> RenderableType:
    models = [
        build_safe_text(f"{role.capitalize()}: {info.name}, {info.precision}, about {checkup.weight_gib[role]} GiB")
        for role, info in checkup.models.items()
    ]
    blocks: list[RenderableType] = [
        build_safe_text(f"Hardware: {checkup.hardware}"),
        *models,
        Text(),
        render_readers(checkup.readers),
    ]
    if checkup.cases:
        blocks += [
            Text(
                f"\nEnd to end, on shipped cases with known cruxes ({checkup.cases}, in {checkup.seconds:.0f} s)",
                "bold",
            ),
            *(Text(f"  {score.hits:>3} of {score.total:<3} {name}") for name, score in checkup.scores.items()),
            Text(
                "The cases are model-labelled, cleaner than real answers, and were used to set the thresholds.", "dim"
            ),
        ]
    return Group(*blocks)


def render_pull_result(result: PullResult) -> RenderableType:
    lines = [
        f"{role.capitalize()}: {model.name} at {model.revision[:12]}, {decimal(model.bytes)}"
        for role, model in result.models.items()
    ]
    if result.folder:
        lines.append(f"Carry {result.folder} to the other machine, and give it there as --model-dir.")
    else:
        lines.append("These are on this machine. No command needs a connection for them.")
    return build_safe_text("\n".join(lines))
