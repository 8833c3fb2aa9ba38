"""Interactive approval on the controlling terminal. Arguments and stdin are ignored, because an agent controls them."""

import os
import secrets
import sys

from cruxlocal.text.sanitize import sanitize_line

_TERMINAL_INPUT_PATH = "CONIN$" if sys.platform == "win32" else "/dev/tty"
_TERMINAL_OUTPUT_PATH = "CONOUT$" if sys.platform == "win32" else "/dev/tty"


def request_approval(action: str, reason: str) -> bool | None:
    """Return whether the user approves `action` once, or None if the process has no controlling terminal."""
    # A random code prevents approval by buffered input or a habitual "y".
    confirmation_code = str(1000 + secrets.randbelow(9000))
    prompt = (
        f"\nProposed action: {sanitize_line(action)}\n"
        f"{sanitize_line(reason)}\n"
        f"Type {confirmation_code} to approve it this once, or Enter to refuse: "
    )
    try:
        with (
            os.fdopen(os.open(_TERMINAL_INPUT_PATH, os.O_RDONLY), errors="replace") as terminal_input,
            os.fdopen(os.open(_TERMINAL_OUTPUT_PATH, os.O_WRONLY), "w", errors="replace") as terminal_output,
        ):
            print(prompt, end="", file=terminal_output, flush=True)
            return terminal_input.readline().strip() == confirmation_code
    except OSError:
        return None
