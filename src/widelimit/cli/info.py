"""`widelimit info`."""

from pathlib import Path
from typing import Any

from sklearn.base import is_classifier

import widelimit as wl
from widelimit._util.memory import format_bytes
from widelimit.cli.output import Outcome, score_text
from widelimit.data.request import listed
from widelimit.views.fitted import flattened


def run_info(path: Path) -> Outcome:
    *steps, model = flattened(wl.load(path))
    estimator, encoding = getattr(model, "estimator_", model), getattr(model, "encoding_", None)
    facts: dict[str, Any] = {"model": type(model).__name__, "input_shape": (*steps, model)[0].input_shape_}
    lines = {
        "Model": f"{facts['model']}, {format_bytes(path.stat().st_size)}",
        "Inputs": f"samples of shape {facts['input_shape']}",
    }
    if encoding:
        facts["columns"] = dict(zip(encoding.names, encoding.kinds, strict=True))
        facts["dropped"] = [name for name in encoding.all_names if name not in facts["columns"]]
        lines["Inputs"] = listed([f"{name} ({kind})" for name, kind in facts["columns"].items()])
        lines |= {"Dropped": listed(facts["dropped"])} if facts["dropped"] else {}
    if not hasattr(estimator, "kernel_"):
        return _outcome(lines, facts)

    steps += [estimator.preprocess_] * (estimator.preprocess_ is not None)
    facts |= {
        "task": "classify" if is_classifier(estimator) else "regress",
        "target": getattr(model, "target_name_", None),
        "classes": estimator.classes_.tolist() if is_classifier(estimator) else None,
        "n": len(estimator.support_),
        "kernel": getattr(model, "kernel_name_", None) or repr(estimator.kernel_),
        "preprocessing": [repr(step) for step in steps],
        "flips": estimator.flips_ != "none",
        "ridge": estimator.ridge_,
        "solver": type(estimator.solver_).__name__,
        "converged": estimator.converged_,
        "held_out": getattr(model, "held_out_", None),
    }
    optional = {
        "Task": f"{facts['task']} {facts['target'] or ''}".strip(),
        "Classes": facts["classes"] and listed(facts["classes"]),
        "Training": f"{facts['n']:,} samples{' and their mirrors' * facts['flips']}",
        "Kernel": facts["kernel"],
        "Preprocessing": ", ".join(facts["preprocessing"]),
        "Solver": f"{facts['solver']}, ridge {facts['ridge']:.3g}{'' if facts['converged'] else ', not converged'}",
        "Held out": facts["held_out"] and score_text(facts["held_out"]),
    }
    return _outcome(lines | {name: text for name, text in optional.items() if text}, facts)


def _outcome(lines: dict[str, str], facts: dict[str, Any]) -> Outcome:
    return Outcome([f"{name + ':':15}{text}" for name, text in lines.items()], facts)
