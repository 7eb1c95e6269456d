"""Self-contained HTML pages, from a template among the assets."""

from pathlib import Path

from widelimit import __version__
from widelimit._util.atomic import replacing
from widelimit._util.names import shortened
from widelimit.views import theme


def write_page(path: Path, name: str, **values: object) -> None:
    """Every page has the report's style, and then its own. All values are escaped."""
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["shortened"] = shortened
    style = "".join(theme.asset(f"{sheet}.css") for sheet in dict.fromkeys(("shared", "report", name)))
    page = environment.from_string(theme.asset(f"{name}.html")).render(version=__version__, style=style, **values)
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="backslashreplace")  # a file's name may be no UTF-8
