"""`widelimit info`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from sklearn.base import is_classifier

import widelimit as wl
from widelimit._util.memory import format_bytes
from widelimit.cli.output import Outcome, score_text
from widelimit.data.request import listed
from widelimit.views.evaluation import Fitted, Model, flattened
from widelimit.views.settings import samples_text


def run_info(path: Path) -> Outcome:
    parts = flattened(model := wl.load(path))
    facts = {"model": type(parts[-1]).__name__, "input_shape": parts[0].input_shape_}
    lines = {
        "Model": f"{facts['model']}, {format_bytes(path.stat().st_size)}",
        "Inputs": samples_text(parts[0].input_shape_),
    }
    if isinstance(parts[-1], Model):
        facts |= _facts(Fitted.of(model))
        lines |= _lines(facts, str(parts[-1]._augmentation))
    return Outcome([f"{name + ':':15}{text}" for name, text in lines.items()], facts)


def _facts(model: Fitted) -> dict[str, object]:
    estimator, encoding = model.estimator, model.encoding
    return ({"columns": encoding.columns, "dropped": list(model.dropped)} if encoding else {}) | {
        "task": "classify" if is_classifier(estimator) else "regress",
        "target": model.last.target_name_,
        "classes": estimator.classes_.tolist() if is_classifier(estimator) else None,
        "n": len(estimator.support_),
        "kernel": model.auto.kernel_name_ if model.auto else repr(estimator.kernel_),
        "backbone": model.embedder and asdict(model.embedder.backbone),
        "preprocessing": list(map(repr, model.preprocessing)),
        "flips": model.last.flips_ != "none",
        "augment": model.last.augment_,
        "ridge": estimator.ridge_,
        "solver": type(estimator.solver_).__name__,
        "converged": estimator.converged_,
        "held_out": model.auto.held_out_ if model.auto else None,
        "holds_out": model.holding_out,
    }


def _lines(facts: dict[str, Any], augmentation: str) -> dict[str, str]:
    lines = {
        "Inputs": "columns" in facts and listed([f"{name} ({kind})" for name, kind in facts["columns"].items()]),
        "Dropped": facts.get("dropped") and listed(facts["dropped"]),
        "Task": f"{facts['task']} {facts['target'] or ''}".strip(),
        "Classes": facts["classes"] and listed(facts["classes"]),
        "Training": f"{facts['n']:,} samples{augmentation}",
        "Kernel": facts["kernel"],
        "Backbone": facts["backbone"] and ", ".join(f"{key} {text}" for key, text in facts["backbone"].items() if text),
        "Preprocessing": ", ".join(facts["preprocessing"]),
        "Solver": f"{facts['solver']}, ridge {facts['ridge']:.3g}{'' if facts['converged'] else ', not converged'}",
        "Held out": facts["held_out"] and score_text(facts["held_out"]),
        "Holding out": facts["holds_out"],
    }
    return {name: text for name, text in lines.items() if text}
