"""What it takes to fit a model again, in full."""

import sys

from sklearn.base import BaseEstimator

from widelimit.views.evaluation import Fitted

_PLACEMENT = ("engine", "memory", "store", "client")  # they change no model


def facts(model: Fitted) -> dict[str, str]:
    estimator, encoding, steps = model.estimator, model.encoding, list(map(_code, model.preprocessing))
    if encoding:
        steps.insert(len(model.steps), "the columns are encoded as numbers, centred and weighted, as the model chose")
    trained = f"{len(estimator.support_):,} {'rows' if encoding else samples_text(model.last.input_shape_)}"
    found = {
        "Training file": model.auto.data_name_ if model.auto else None,
        "Training data": f"{trained}{model.last._augmentation}",
        "Target": model.last.target_name_,
        "Columns": encoding and ", ".join(f"{name} ({kind})" for name, kind in encoding.columns.items()),
        "Dropped": ", ".join(f"{name} ({reason})" for name, reason in model.dropped.items()),
        "Holding out": model.holding_out,
        "Preprocessing": ", ".join(steps) or "none",
        "Backbone": model.embedder and repr(model.embedder.backbone),
        "Choice of kernel": model.auto.kernel_name_ if model.auto else None,
        "Kernel, on those numbers" if encoding or model.embedder else "Kernel": repr(estimator.kernel_),
        "Ridge": f"{estimator.ridge_:.15g}",
        "Solver": repr(estimator.solver_),
    }
    return {name: text for name, text in found.items() if text}


def samples_text(shape: tuple[int | None, ...]) -> str:
    """None stands for an axis whose length may vary."""
    if None not in shape:
        return f"samples of shape {shape}"
    return "samples of any size" + (f" with {shape[-1]:,} channel{'s' * (shape[-1] > 1)}" if shape[-1] else "")


def model_code(model: Fitted) -> str:
    """The Python expression for the unfitted model."""
    parts = [_code(step) for step in (*model.steps, model.last)]
    return f"make_pipeline({', '.join(parts)})" if model.steps else parts[0]


def _code(step: object) -> str:
    """scikit-learn's own repr drops the middle of a long text."""
    if not isinstance(step, BaseEstimator):
        return repr(step)
    if not type(step).__module__.startswith("widelimit"):
        return BaseEstimator.__repr__(step, N_CHAR_MAX=sys.maxsize)
    usual, settings = type(step)().get_params(deep=False), step.get_params(deep=False)
    changed = [name for name, value in settings.items() if name not in _PLACEMENT and repr(value) != repr(usual[name])]
    return f"{type(step).__name__}({', '.join(f'{name}={settings[name]!r}' for name in changed)})"
