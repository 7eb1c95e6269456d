"""From an evaluation to the finished file."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from widelimit import __version__
from widelimit._util.atomic import check_writable, replacing
from widelimit._util.checks import file_path
from widelimit._util.errors import WidelimitError
from widelimit._util.extras import require_extra
from widelimit._util.progress import Progress
from widelimit.views import theme
from widelimit.views.evaluation import Classified, Evaluation, evaluate
from widelimit.views.report import sections
from widelimit.views.report.settings import model_code, model_facts
from widelimit.views.worst import worst_mistakes

_MISTAKES = 12


def report(model: Any, x: Any, y: ArrayLike, path: str | os.PathLike[str], *, progress: Progress = None) -> None:
    """Write one self-contained HTML page on how a fitted model does on (x, y), as `widelimit evaluate --report` does.

    It has the score and its standard error, a plot of the predictions, the worst mistakes with their most similar
    training samples, the ridge search and the solver's convergence, and the model's settings.
    """
    destination = file_path("path", path)
    check_destination(destination)
    write_report(evaluate(model, x, y, progress), destination, progress)


def check_destination(path: Path) -> None:
    """All that can be refused before the long work."""
    for package in ("plotly", "jinja2"):
        require_extra("plot", package)
    check_writable(path)
    if path.resolve().suffix.lower() not in (".html", ".htm"):
        raise WidelimitError(f"The report is an HTML file, and {path} is not named like one. End the name with .html.")


def write_report(
    evaluation: Evaluation, path: Path, progress: Progress, *, title: str | None = None, command: str | None = None
) -> None:
    import jinja2
    from plotly.offline import get_plotlyjs

    views = files("widelimit.views")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["shortened"] = theme.shortened
    model, classifies = evaluation.model, isinstance(evaluation, Classified)
    page = environment.from_string((views / "report/page.html").read_text("utf-8")).render(
        title=title or type(model.last).__name__,
        version=__version__,
        classifies=classifies,
        results=sections.results(evaluation),
        mistakes=worst_mistakes(evaluation, _MISTAKES, progress),
        fit=sections.fit(model),
        facts=model_facts(model),
        code=model_code(model),
        command=command,
        style="".join((views / name).read_text("utf-8") for name in ("shared.css", "report/page.css")),
        plotly=get_plotlyjs(),
        config=theme.CONFIG,
    )
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="backslashreplace")  # a file's name may be no UTF-8
