"""What it takes to fit a model again."""

from typing import Any

from sklearn.base import BaseEstimator

from widelimit.data.request import listed
from widelimit.views.fitted import Fitted

_PLACEMENT = ("engine", "memory", "store", "client")  # they change no model


def model_facts(model: Fitted) -> dict[str, str]:
    estimator, encoding = model.estimator, getattr(model.last, "encoding_", None)
    mirrors = "" if estimator.flips_ == "none" else ", and their mirrors"
    steps = [_code(step) for step in (*model.steps, estimator.preprocess_) if step is not None]
    if encoding:
        steps.insert(len(model.steps), "the columns are encoded as numbers, centred and weighted, as the model chose")
    facts = {
        "Training file": getattr(model.last, "data_name_", None),
        "Training data": f"{len(estimator.support_):,} samples of shape {model.last.input_shape_}{mirrors}",
        "Target": getattr(model.last, "target_name_", None),
        "Columns": encoding
        and listed([f"{name} ({kind})" for name, kind in zip(encoding.names, encoding.kinds, strict=True)]),
        "Dropped": encoding and listed([name for name in encoding.all_names if name not in encoding.names]),
        "Preprocessing": listed(steps),
        "Choice of kernel": getattr(model.last, "kernel_name_", None),
        "Kernel, on those numbers" if encoding else "Kernel": repr(estimator.kernel_),
        "Ridge": f"{estimator.ridge_:.15g}",
        "Solver": repr(estimator.solver_),
    }
    return {name: text for name, text in facts.items() if text}


def model_code(model: Fitted) -> str:
    """The Python expression for the unfitted model."""
    parts = [_code(step) for step in (*model.steps, model.last)]
    return f"make_pipeline({', '.join(parts)})" if model.steps else parts[0]


def _code(step: Any) -> str:
    if not isinstance(step, BaseEstimator) or not type(step).__module__.startswith("widelimit"):
        return repr(step)
    # scikit-learn's own repr drops the middle of a long network.
    usual, settings = type(step)().get_params(deep=False), step.get_params(deep=False)
    changed = [name for name, value in settings.items() if name not in _PLACEMENT and repr(value) != repr(usual[name])]
    return f"{type(step).__name__}({', '.join(f'{name}={settings[name]!r}' for name in changed)})"
