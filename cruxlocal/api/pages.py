"""Writing HTML pages that do not belong to a run directory."""

import hashlib
from pathlib import Path

from cruxlocal.core.errors import InputError
from cruxlocal.core.storage import get_cache_directory, write_file_atomically
from cruxlocal.results.evaluation import MeasurementReport

# Every generated page has this Content-Security-Policy directive within its first bytes.
_PAGE_SIGNATURE = b"style-src 'sha256-"
_MAX_SIGNATURE_OFFSET = 1000


def check_page_path(path: str | Path | None) -> None:
    """Raise InputError if writing a page to `path` would overwrite anything but a generated page."""
    if path is None:
        return
    path = Path(path).expanduser()
    if path.exists() and not (path.is_file() and _PAGE_SIGNATURE in path.read_bytes()[:_MAX_SIGNATURE_OFFSET]):
        raise InputError(f"{path} is not a page that cruxlocal wrote, and is left as it is. Give another path.")


def write_page(html: str, path: str | Path | None) -> str:
    """Write `html` to `path`, or by default to a content-addressed file in the cache directory. Returns the path."""
    default_name = f"{hashlib.sha256(html.encode()).hexdigest()[:12]}.html"
    path = Path(path).expanduser() if path else get_cache_directory("pages") / default_name
    write_file_atomically(path, html)
    return str(path)


def write_report_page[M: MeasurementReport](result: M, path: str | Path | None) -> M:
    """Write `result` as an HTML page, and return a copy whose `page` is the page's path."""
    from cruxlocal.render.evaluation import render_measurements_page

    return result.model_copy(update={"page": write_page(render_measurements_page(result), path)})
