"""Importing optional dependencies."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from cruxlocal.core.errors import InputError


@contextmanager
def require_extra(extra: str, feature_name: str) -> Iterator[None]:
    """Convert a ModuleNotFoundError in the block to an InputError with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{feature_name} needs {error.name}, which is not installed. "
            f"Run: {shlex.quote(sys.executable)} -m pip install 'cruxlocal[{extra}]'"
        ) from None
