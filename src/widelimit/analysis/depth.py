"""Whether a deep network's signal dies, explodes or forgets its input, and what would cure that."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, real_number, samples
from widelimit._util.errors import AccuracyError, WidelimitError
from widelimit._util.memory import Memory, budget
from widelimit.analysis.chaos import critical_w_var
from widelimit.analysis.signals import Inputs, Stage, flat_inputs, follow, real_inputs, rewritten, shapeless_stages
from widelimit.kernels.neural import Kernel
from widelimit.networks.layers import Layer, check_layer
from widelimit.networks.plan import Affine, Pointwise, Step, walk

EXTREME = 1e4  # a factor by which the variance, the gain or the distance between inputs has changed too much
_PARALLEL = 1e-12  # a correlation this close to 1 differs from it by rounding alone
_MOST_ROWS = 30  # that are printed
_FINDINGS = {
    "healthy": "The signal keeps its size, and tells inputs apart.",
    "explodes": "The signal explodes: its variance reaches {variance:.2g}.",
    "collapses": "The kernel has collapsed to a constant: inputs end with a correlation within {gap:.1g} of 1.",
    "dies": "The signal dies: its variance falls to {variance:.2g}.",
    "chaotic": "The network is chaotic: it forgets which inputs were close, and gradients have a gain of {gain:.2g}.",
    "forgets": "The network forgets small changes to its input: gradients have a gain of {gain:.2g}.",
}
_UNTESTED = (
    "The signal keeps its size. These samples do not differ in direction, so they cannot show whether it tells inputs "
    "apart. Pass others, or leave x out."
)
_USUAL_REMEDIES = {
    "explodes": "Use a smaller w_std or fewer layers, or put a LayerNorm before each activation.",
    "collapses": "Use fewer layers or Residual blocks. A larger w_std or a smaller b_std may help too.",
    "dies": "Use a larger w_std or fewer layers, or put a LayerNorm before each activation.",
    "chaotic": "Use a smaller w_std, fewer layers, or Residual blocks.",
    "forgets": "Use an activation that has a slope, a larger w_std, fewer layers, or Residual blocks.",
}


@dataclass(frozen=True, eq=False, repr=False)
class Propagation:
    """What `propagation` found. It prints as a table.

    Attributes:
        layers: "input", and then each layer's number and name. Each array has an entry for each of them.
        variance: The mean square of a unit.
        correlation: The cosine between two inputs' values.
        gradient_gain: The factor of a gradient's squared norm, on its way back to the input, at equal widths.
        verdict: "healthy", "explodes", "collapses", "dies", "chaotic" or "forgets".
        advice: The verdict in words, with the remedy.

    Examples:
        >>> import widelimit as wl
        >>> wl.propagation(wl.Serial(wl.Dense(64, w_std=2.0), wl.Relu()), correlation=0.0)
        layer     variance  correlation  gradient gain
        input            1     0.000000              1
        1 Dense          4     0.000000              4
        2 Relu           2     0.318310              2
        The signal keeps its size, and tells inputs apart.
    """

    layers: tuple[str, ...]
    variance: Array
    correlation: Array
    gradient_gain: Array
    verdict: str
    advice: str
    _landmarks: Array  # the ends, and the layers with weights: the values between those only make a zigzag

    def __repr__(self) -> str:
        shown = np.arange(len(self.layers)) if len(self.layers) <= _MOST_ROWS else self._landmarks
        shown = np.unique(shown[np.linspace(0, len(shown) - 1, _MOST_ROWS).round().astype(int)])
        width = max(map(len, self.layers))
        rows = (
            f"{self.layers[at]:{width}} {self.variance[at]:10.4g} {self.correlation[at]:12.6f} "
            f"{self.gradient_gain[at]:14.4g}"
            for at in shown
        )
        return "\n".join([f"{'layer':{width}}   variance  correlation  gradient gain", *rows, self.advice])


def propagation(
    net: Layer | Kernel,
    x: ArrayLike | None = None,
    *,
    variance: float | None = None,
    correlation: float | None = None,
    memory: Memory = None,
) -> Propagation:
    """The variance, the correlation and the gradient's gain after each layer of `net`, at infinite width.

    Without samples it follows two inputs that are the same at every position, so that a convolution acts as `Dense`
    and a pool does nothing.

    Args:
        net: A network, or its `Kernel`. A `Serial` is opened, and any other container counts as one layer.
        x: At least two samples, of which it follows some.
        variance: Without `x`, that of the two inputs. The default is 1.
        correlation: Without `x`, that of the two inputs, from −1 to below 1. The default is 0.5.
        memory: The most that the call may allocate, such as `"2GB"`.

    Returns:
        The values at each layer, with a verdict and a remedy.

    Examples:
        >>> import widelimit as wl
        >>> found = wl.propagation(wl.mlp(30, w_std=1.0, b_std=0.0))
        >>> found.variance[:5], found.verdict  # each Relu halves it
        (array([1.  , 1.  , 0.5 , 0.5 , 0.25]), 'dies')
    """
    check_layer("net", net := net.net if isinstance(net, Kernel) else net)
    if x is None:
        variance = real_number("variance", 1.0 if variance is None else variance, positive=True)
        correlation = real_number("correlation", 0.5 if correlation is None else correlation, minimum=-1)
        if correlation >= 1:
            raise WidelimitError(f"correlation must be below 1, so that the two inputs differ, not {correlation:g}.")
        stages, inputs = flat_inputs(shapeless_stages(net), variance, correlation)
    elif variance is None and correlation is None:
        stages, inputs = real_inputs(net, samples("x", x), budget(memory))
    else:
        raise WidelimitError("variance and correlation stand in for samples. Pass them or x, but not both.")
    table = _table(stages, inputs)
    verdict, advice = _judged(stages, table)
    if verdict != "healthy":
        advice += f" {_at_the_edge(stages, table) or _USUAL_REMEDIES[verdict]}"
    weighted = (at for at, one in enumerate(stages, 1) if any(isinstance(step, Affine) for step in walk(one.steps)))
    names, landmarks = ("input", *(stage.name for stage in stages)), np.unique([0, *weighted, len(stages)])
    return Propagation(names, table[0], table[1], table[2], verdict, advice, landmarks)


def _table(stages: Sequence[Stage], inputs: Inputs) -> Array:
    """The three rows. They are NaN after an explosion, once float64 or an integral gives out."""
    table = np.full((3, len(stages) + 1), math.nan)
    with np.errstate(all="ignore"):
        try:
            for at, column in enumerate(follow(stages, inputs)):
                table[:, at] = column
                if not math.isfinite(column[0]):
                    table[:, at] = math.inf, math.nan, math.nan
                    break
        except AccuracyError:
            if np.nanmax(table[0]) < EXTREME * max(table[0, 0], 1):
                raise
    if not 0 < table[0, 0] < math.inf:
        raise WidelimitError(f"The samples' mean square is {table[0, 0]:g} in float64. Scale them to about 1.")
    return table


def _judged(stages: Sequence[Stage], table: Array) -> tuple[str, str]:
    variances, correlations, gains = table
    # What a pool does to the sizes comes from the number of positions, however shallow the network is.
    pools = 1 + np.flatnonzero([stage.is_fixed_map for stage in stages])
    with np.errstate(all="ignore"):
        variance, gain = (row[-1] / np.nanprod(row[pools] / row[pools - 1]) for row in (variances, gains))
        relative_gain = gain * variances[0] / variance
    gap, least, most = 1 - correlations[-1], *sorted([variances[0], 1])
    differ = correlations[0] < 1 - _PARALLEL
    symptoms = {
        "explodes": not variances[-1] < math.inf or variance > EXTREME * most,
        "collapses": differ and gap < min(1 / EXTREME, (1 - correlations[0]) / 100),
        "dies": variance < least / EXTREME or not variances[-1],
        "chaotic": relative_gain > EXTREME,
        "forgets": relative_gain < min(variances[0], 1) / EXTREME**2,
    }
    verdict = next((name for name, found in symptoms.items() if found), "healthy")
    if verdict == "healthy" and not (differ or gap >= 1 / EXTREME):
        return verdict, _UNTESTED
    last = variances[~np.isnan(variances)][-1]
    return verdict, _FINDINGS[verdict].format(variance=last, gap=max(gap, 1e-15), gain=gains[-1])


def _at_the_edge(stages: Sequence[Stage], table: Array) -> str | None:
    """The advice to use the critical w_std of the usual activation and bias, if it works for inputs like these."""
    steps = [step for stage in stages for step in walk(stage.steps)]
    activations = Counter(step for step in steps if isinstance(step, Pointwise)).most_common(1)
    biases = Counter(step.b_var for step in steps if isinstance(step, Affine)).most_common(1)
    stages, inputs = flat_inputs(stages, table[0, 0], table[1, 0] if table[1, 0] < 1 else 0.5)

    def works(change: Callable[[Affine], Affine]) -> bool:
        def changed(step: Step) -> Iterable[Step]:
            return [change(step) if isinstance(step, Affine) else step]

        trial = [stage._replace(steps=rewritten(stage.steps, changed)) for stage in stages]
        with suppress(AccuracyError):
            return _judged(trial, _table(trial, inputs))[0] == "healthy"
        return False

    if not biases or works(lambda step: step):  # the fault then lies in how positions are mixed
        return None
    for b_var, extra in ((biases[0][0], {}), (0.0, {"b_var": 0.0})):
        if w_var := critical_w_var([step for step, _ in activations], b_var):
            w_std = float(f"{math.sqrt(w_var):.4g}")
            if works(partial(replace, w_var=w_std**2, **extra)):
                settings = f"w_std={w_std:g}" + " and b_std=0" * bool(extra)
                return f"Use {settings} in every layer, which is the edge of chaos, or use fewer layers."
    return None
