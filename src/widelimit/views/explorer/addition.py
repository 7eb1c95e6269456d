"""Page 4: addition modulo p, which kernel regression memorizes and does not learn."""

import numpy as np

import widelimit as wl
from widelimit._util.checks import Array
from widelimit.views.explorer.page import Choice, Drawing, Page, Slider
from widelimit.views.figures.grids import matrix

_KERNELS = {
    "NTK": wl.Kernel(wl.mlp(3), engine="reference"),
    "NNGP": wl.Kernel(wl.mlp(3), kind="nngp", engine="reference"),
    "RBF": wl.Rbf(1.0),
}
_RIDGE = 1e-6


def draw(kernel: wl.Kernel | wl.Rbf, p: int, percent: int) -> Drawing:
    x, y = wl.datasets.modular_addition(p)
    held_out = np.random.default_rng(0).permutation(p * p) < round(percent / 100 * p * p)
    seen, gram = ~held_out, kernel(x)
    # Regression on one-hot sums, rather than the classifier, has an output even for a sum that no training pair has.
    model = wl.KernelRegressor("precomputed", ridge=_RIDGE).fit(gram[seen][:, seen], np.eye(p)[y[seen]])
    outputs = np.asarray(model.predict(gram[:, seen]))
    answers, support = outputs.round(6).argmax(axis=1), outputs[np.arange(p * p), y]
    right = answers == y
    marked = np.char.add(np.where(right, "✓", "✗"), answers.astype(str))
    text = np.where(held_out | ~right, marked, "").reshape(p, p)
    mass = (seen / seen.sum()).reshape(p, p)
    figures = [
        matrix(x, rows="pair p·a + b", columns="position: a, then p + b", entries="input"),
        matrix(mass, rows="a", columns="b", entries="mass", limits=(0, mass.max())),
        matrix(gram, rows="pair i", columns="pair j"),
        matrix(support.reshape(p, p), rows="a", columns="b", entries="output for the true sum", text=text),
    ]
    for two_valued in figures[:2]:
        two_valued.data[0].showscale = False
    figures[3].data[0].update(zmin=min(support.min(), 0), zmax=max(support.max(), 1))
    finding = _finding(right[seen], right[held_out], p)
    for pair in np.flatnonzero(~right)[:1]:
        a, b = divmod(pair, p)
        finding += f" The mark {marked[pair]} at a = {a}, b = {b} says that it answers {answers[pair]}, not {y[pair]}."
    return Drawing(figures, finding)


def _finding(seen: Array, unseen: Array, p: int) -> str:
    """From whether each training pair and each held-out pair is right."""
    text = f"Of the N = {len(seen)} training pairs, each of mass 1/{len(seen)}, the model gets {seen.sum()} right."
    if not len(unseen):
        return text
    text += f" Of the {len(unseen)} held-out pairs it gets {unseen.sum()} right, where guessing gets 1 in {p}."
    fails = unseen.mean() <= 1 / p
    return text + " So it fails: it has memorized the table, and has not learnt to add." * bool(fails)


PAGE = Page(
    path="addition",
    tab="Modular addition",
    title="Addition modulo p",
    text=(
        "A pair (a, b) is two one-hot vectors side by side, and its class is the sum modulo p. With none held out, the "
        "p² pairs each have mass 1/p². The kernel sees only whether two pairs share a or share b, and pairs that share "
        "just one never have the same sum. So a held-out pair's most similar training pairs all vote for wrong answers."
    ),
    formulas=[
        r"x = (e_a, e_b) \in \mathbb{R}^{2p}",
        r"y = (a + b) \bmod p",
        r"\hat P = \tfrac1N \sum\nolimits_i \delta_{x_i}",
        r"f(z) = k(z, x)\, \alpha + \text{const}",
    ],
    controls=[
        Choice("kernel", "kernel", _KERNELS),
        Slider("p", "p", range(3, 12), 7),
        Slider("percent", "% held out", range(0, 65, 5), 20),
    ],
    headings=[
        "The one-hot inputs: dark is 1",
        "The empirical distribution: dark is 1/N, light is held out",
        "The kernel matrix",
        "The model’s answers on held-out pairs, right (✓) or wrong (✗)",
    ],
    draw=draw,
    terms={
        "✗6": (
            "The model answers 6 for the pair in that row a and column b, which is wrong. ✓6 would be a right answer. "
            "The answer is the sum with the largest output, and the smallest of those that tie."
        ),
        "No mark": "A training pair that the model gets right.",
        "A cell’s colour": "The model’s output for the true sum. Training asks for 1 there, and 0 for every other sum.",
    },
)
