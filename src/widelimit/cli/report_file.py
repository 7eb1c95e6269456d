"""`widelimit evaluate --report`."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from widelimit.cli.fitting import refuse_overwriting
from widelimit.cli.output import say
from widelimit.cli.saved_model import SavedModel
from widelimit.cli.settings import READING_FLAGS, Placement
from widelimit.data.request import Request
from widelimit.estimators.scores import Score
from widelimit.views.evaluation import Samples, evaluate_samples
from widelimit.views.report.document import check_destination, write_report


@dataclass(frozen=True)
class ReportFile:
    """A report that was asked for, with the rest of the command. One that cannot be written is refused at once."""

    path: Path
    model: Path
    request: Request
    limit: int | None
    seed: int
    placement: Placement

    def __post_init__(self) -> None:
        refuse_overwriting("--report", self.path, self.model, self.request.path)
        check_destination(self.path)

    def write(self, saved: SavedModel, samples: Samples, y: Any) -> Score:
        evaluation = evaluate_samples(saved, samples, y, True, from_file=True)
        title = f"{self.model.name} on {self.request.path.resolve().name}"
        write_report(evaluation, self.path, True, title=title, command=self._command())
        say(f"Wrote the report to {self.path}.")
        return evaluation.score

    def _command(self) -> str:
        """It leaves out where the work ran, except for the engine, which can change the last digits."""
        flags: dict[str, Any] = {name: getattr(self.request, name) for name in READING_FLAGS}
        flags |= {"limit": self.limit, "seed": self.seed if self.limit else None}
        flags |= {"engine": None if self.placement.engine == "auto" else self.placement.engine, "report": self.path}
        if flags["delimiter"] == "\t":
            flags["delimiter"] = "tab"
        paths = [f"./{path}" if str(path).startswith("-") else str(path) for path in (self.model, self.request.path)]
        options = [word for name, value in flags.items() if value is not None for word in (f"--{name}", str(value))]
        return shlex.join(["widelimit", "evaluate", *paths, *options])
