from typing import Annotated, Unpack

from typer import Option

import cruxlocal
from cruxlocal.api.load import ModelOptions
from cruxlocal.cli import options
from cruxlocal.cli.console import display_progress, print_result
from cruxlocal.render.diagnostics import render_checkup


@options.add_model_options
def doctor(
    cases: Annotated[int | None, Option(help="Shipped cases to analyse. Default: all 20 on a GPU, 2 without.")] = None,
    as_json: options.Json = False,
    **model_options: Unpack[ModelOptions],
) -> None:
    """Show the hardware and models, and measure how far their results can be trusted."""
    with display_progress() as progress:
        result = cruxlocal.doctor(
            cases=cases,
            progress=progress,
            **model_options,
        )
    print_result(result, as_json, render_checkup)
