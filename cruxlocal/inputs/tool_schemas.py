"""Normalization of an agent's tools from the OpenAI, Anthropic and MCP function-calling schemas."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cruxlocal.core.errors import InputError
from cruxlocal.core.types import FrozenModel
from cruxlocal.inputs.text_files import read_text

ToolsLike = str | Path | Sequence[Mapping[str, Any] | str] | None
"""Schemas, their JSON, or a path to it. None is a general assistant; an empty list is an agent with no tools."""


class ToolSchema(FrozenModel):
    """The parts of a function schema that prompts use."""

    name: str
    description: str
    required: dict[str, str]  # Each required parameter's description, by name.


def load_tools_json(tools: ToolsLike, tool_name: str = "") -> str:
    """Return `tools` as a JSON list of `ToolSchema`, or "" for None. Raises InputError for an invalid schema.

    If a tool is named `tool_name`, the other tools are dropped.
    """
    if tools is None:
        return ""
    if isinstance(tools, Path) or (isinstance(tools, str) and not tools.lstrip().startswith(("[", "{"))):
        tools = read_text(Path(tools).expanduser())
    schemas = json.loads(normalize_tools(tools))
    return json.dumps([schema for schema in schemas if schema["name"] == tool_name] or schemas)


def normalize_tools(tools: Any) -> str:
    """Return `tools` as a JSON list of `ToolSchema`. A string is always parsed as JSON, never used as a path."""
    try:
        schemas = json.loads(tools) if isinstance(tools, str) else tools
        if isinstance(schemas, Mapping):
            schemas = schemas.get("tools", [schemas])
        return json.dumps([_parse_schema(schema).model_dump() for schema in schemas])
    except ValueError, TypeError, KeyError, AttributeError:
        raise InputError(
            'Tools must be a JSON list of function schemas, each with a "name", a "description" and "parameters"; '
            f"got {tools!r:.60}."
        ) from None


def parse_tools_json(text: str) -> list[ToolSchema] | None:
    """Return the schemas in the output of `load_tools_json`, or None for ""."""
    return [ToolSchema(**fields) for fields in json.loads(text)] if text else None


def _parse_schema(schema: Mapping[str, Any] | str) -> ToolSchema:
    fields = json.loads(schema) if isinstance(schema, str) else schema
    fields = fields.get("function", fields)
    parameters = fields.get("parameters") or fields.get("inputSchema") or fields.get("input_schema") or {}
    properties = parameters.get("properties", parameters)
    required_names = parameters.get("required") or fields.get("required") or []
    return ToolSchema(
        name=fields["name"],
        description=_get_description(fields),
        required={name: _get_description(properties.get(name, {})) for name in required_names},
    )


def _get_description(schema: Mapping[str, Any]) -> str:
    return " ".join(str(schema.get("description") or "").split())
