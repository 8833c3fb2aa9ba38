"""Commands on a small and a large input, through Python, MCP and the CLI, beside the hardware's floor.

Python and MCP are timed with the models loaded, and the CLI from a cold start.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import anyio
import typer
from benchmark.calls import Call, iter_calls
from benchmark.engine import instrument_models
from benchmark.meter import Meter, measure_seconds
from huggingface_hub.constants import HF_HUB_CACHE
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

import cruxlocal

Column = dict[str, str]


def time_python_calls(calls: Iterable[Call]) -> Column:
    meter = Meter()
    models = cruxlocal.load()
    instrument_models(models, meter)
    models.load_and_calibrate(cruxlocal.Progress())
    print(meter)
    timings = {
        call.name: meter.measure_timing(partial(call.function, **call.arguments, models=models)) for call in calls
    }
    return {name: f"{timing.floor_seconds:.1f} | {timing.seconds:.1f}" for name, timing in timings.items()}


def time_cli_calls(calls: Iterable[Call]) -> Column:
    def run_command(call: Call) -> None:
        process = subprocess.run([sys.executable, "-m", "cruxlocal", *call.command, "--json"], capture_output=True)
        assert process.returncode in (0, 10, 20), process.stderr

    return {call.name: f"{measure_seconds(partial(run_command, call)):.1f}" for call in calls}


def time_mcp_calls(calls: Iterable[Call]) -> Column:
    async def time_tool_call(client: Client, tool: str, arguments: dict[str, Any]) -> str:
        start_time = time.perf_counter()
        result = await client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        return f"{time.perf_counter() - start_time:.1f}"

    async def run_session() -> Column:
        server = StdioServerParameters(command=sys.executable, args=["-m", "cruxlocal", "mcp"], env=dict(os.environ))
        async with Client(stdio_client(server)) as client:
            await time_tool_call(
                client, "analyze", {"question": "Is it red?", "answers": ["It is red.", "It is blue."]}
            )
            return {call.name: await time_tool_call(client, call.tool, call.arguments) for call in calls if call.tool}

    return anyio.run(run_session)


def main(
    answers: Annotated[Path | None, typer.Option(help="Also analyse this JSON: a question and its answers.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Only rows with this name prefix. Repeatable.")] = None,
) -> None:
    long_input = json.loads(answers.read_bytes()) if answers else None
    columns: list[Column] = []
    timers: list[Callable[[Iterable[Call]], Column]] = [time_cli_calls, time_mcp_calls, time_python_calls]
    for time_calls in timers:
        with TemporaryDirectory() as temporary_directory, chdir(temporary_directory):  # Isolates the caches.
            os.environ.update(
                XDG_DATA_HOME=temporary_directory, XDG_CACHE_HOME=temporary_directory, HF_HUB_CACHE=HF_HUB_CACHE
            )
            columns.insert(
                0, time_calls(call for call in iter_calls(long_input) if call.name.startswith(tuple(only or [""])))
            )
    print("| Command | Floor, s | Python, s | MCP, s | CLI, s |\n" + "|---" * 5 + "|")
    for name in columns[0]:
        print("|", " | ".join([name, *(column.get(name, "") for column in columns)]), "|")


if __name__ == "__main__":
    typer.run(main)
