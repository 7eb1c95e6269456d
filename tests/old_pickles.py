"""Whatever else a program can pickle, beside the networks, kernels and models of releases.py.

Run as a script, it records a commit in fixtures/pickles/COMMIT.tar.xz, with that commit's own code:

    PYTHONPATH=../frozen/src .venv/bin/python tests/old_pickles.py COMMIT

It leaves out what that commit cannot make. Records refer to the cases below, so add to these and change none. A
`Prediction`, and a Gram with tiles in a store, have never been picklable.
"""

import contextlib
import json
import pickle
import shutil
import sys
import tarfile
import tempfile
from functools import partial
from operator import attrgetter
from pathlib import Path

import joblib
import numpy as np
import releases
import torch
from releases import DENSE, EVERY_LAYER, FRAME, HEAD, IMAGES, NAMES, NUMBERS, POOLED, ROWS
from scipy.sparse import csr_array
from sklearn.model_selection import GridSearchCV

import widelimit as wl

RECORDS = Path(__file__).resolve().parent / "fixtures/pickles"
SPARSE, PAIR = csr_array(ROWS * (ROWS > 0)), (ROWS, ROWS[:, :2].copy())
SOLVERS = {
    "cholesky": wl.Cholesky(),
    "cg": wl.ConjugateGradient(),
    "boosting": wl.Boosting(6),
    "flow": wl.GradientFlow(5.0),
}


def module():
    return wl.to_torch(DENSE, 3, dtype=torch.float64)


def of_pairs():
    torch.manual_seed(0)
    return wl.EmpiricalKernel(torch.nn.Bilinear(3, 2, 1).double())


def raised(call):
    try:
        call()
    except (wl.WidelimitError, wl.SingularMatrixWarning) as error:
        return error
    raise AssertionError("nothing was raised")


def damaged_file():
    with tempfile.NamedTemporaryFile() as file:
        wl.load(file.name)


def used(make, use):
    """An object may keep what it has computed."""
    use(value := make())
    return value


def public(name):
    return attrgetter(name)(wl)


def _kinds(error):
    return [str(error), *(name for name in wl.__all__ if getattr(wl, name) in type(error).__mro__)]


def _trained(net):
    outputs = net(torch.as_tensor(IMAGES[:2] / 256 if hasattr(net, "input_shape") else ROWS[:2]))
    gradients = torch.autograd.grad(outputs.sum(), list(net.parameters()))
    return [*outputs.detach().ravel().tolist(), *(float(gradient.sum()) for gradient in gradients)]


def _course(dynamics):
    return [*dynamics.predict(ROWS[12:], 2.0).mean.ravel(), dynamics.loss(2.0), dynamics.max_rate]


def _entries(gram):
    return [*gram.block(slice(3), slice(4)).ravel(), *(gram @ np.ones(gram.shape[1]))[:3], *np.log(gram.shape)]


def _with_error_bars(x):
    return lambda model: np.ravel(model.predict(x, return_std=True))


def _probabilities(x):
    return lambda model: model.predict_proba(x).ravel()


def _values(x):
    return lambda kernel: kernel(x[:2], x[1:3]).ravel()


def _solved(solution):
    return [*solution.coef, solution.converged, *wl.solve(np.eye(2), [1, 2], solver=solution.solver).coef]


GRAMS = {
    "dense": lambda: wl.gram(wl.Kernel(DENSE), ROWS),
    "cross": lambda: wl.gram(wl.Rbf(2), ROWS[:3], ROWS, preprocess=wl.ZCA()),
    "images": lambda: wl.gram(wl.Kernel(POOLED), IMAGES[:4]),
    "function": lambda: wl.gram(np.inner, ROWS),
    "random-cross": lambda: wl.gram(releases.random_features(), ROWS[:3], ROWS, preprocess=wl.ZCA()),
    "linear": lambda: wl.gram(wl.Linear(), ROWS),
    "random": lambda: wl.gram(releases.random_features(), ROWS),
    "stored": lambda: wl.gram(releases.random_features(), ROWS, store="store"),
    "patches": lambda: wl.gram(wl.Composed(releases.patches(), HEAD), IMAGES),
    "recomputed": lambda: wl.gram(wl.Rbf(2), np.tile(ROWS, (60, 1)), memory="3MB"),
    "sparse": lambda: wl.gram(wl.Rbf(2), SPARSE),
    "pairs": lambda: wl.gram(of_pairs(), PAIR),
}
DYNAMICS = {
    "infinite": lambda: wl.Dynamics(DENSE, ROWS[:12], NUMBERS[:12]),
    "cross-entropy": lambda: wl.Dynamics(wl.mlp(1, outputs=3), ROWS[:12], np.arange(12) % 3, loss="cross_entropy"),
    "module": lambda: wl.Dynamics.of_module(module(), ROWS[:12], NUMBERS[:12]),
}
ERRORS = {
    "architecture": lambda: wl.Kernel(wl.Serial(wl.Relu(), wl.Relu()))(ROWS),
    "memory": lambda: wl.Rbf(2)(ROWS, memory=10),
    "damaged": damaged_file,
    "module": lambda: wl.empirical_ntk(torch.nn.Linear(2, 1), ROWS),
}
# How to make each, and what to ask of it.
CASES = {
    "twin": (lambda: wl.to_torch(EVERY_LAYER, IMAGES.shape[1:], dtype=torch.float64), _trained),
    "twin-pooled": (lambda: wl.to_torch(POOLED, IMAGES.shape[1:], parametrization="standard"), _trained),
    "linearized": (lambda: wl.linearize(module()), _trained),
    "kernel-of-twin": (lambda: used(lambda: wl.EmpiricalKernel(module()), _values(ROWS)), _values(ROWS)),
    "kernel-of-linearized": (lambda: wl.EmpiricalKernel(wl.linearize(module())), _values(ROWS)),
    "patches": (lambda: used(lambda: releases.patches().fit(IMAGES), _values(IMAGES)), _values(IMAGES)),
    "patches-with-fingerprint": (
        lambda: used(lambda: releases.patches().fit(IMAGES), attrgetter("fingerprint")),
        lambda kernel: [kernel.fingerprint],
    ),
    "method": (lambda: wl.Kernel(DENSE).diag, lambda diag: diag(ROWS)),
    "unfitted": (lambda: wl.AutoClassifier(net=DENSE), lambda model: model.fit(ROWS, NAMES).classes_),
    "sparse": (lambda: releases.regressor().fit(SPARSE, NUMBERS), _with_error_bars(ROWS[:2])),
    "sparse-auto": (lambda: wl.AutoClassifier(net=DENSE).fit(SPARSE, NAMES), _probabilities(ROWS[:2])),
    "several-inputs": (lambda: releases.regressor(of_pairs()).fit(PAIR, NUMBERS), _with_error_bars(PAIR)),
    "strays": (
        lambda: wl.AutoRegressor(net=DENSE).fit(FRAME.assign(area=[*ROWS[:13, 0], 1e9]), NUMBERS),
        _with_error_bars(FRAME[:2]),
    ),
    "flips": (
        lambda: used(lambda: releases.fitted("folded"), _probabilities(IMAGES[:2])),
        _probabilities(IMAGES[:2]),
    ),
    "search": (
        lambda: GridSearchCV(releases.regressor(), {"kernel": [wl.Linear(), wl.Rbf(2)]}, cv=2).fit(ROWS, NUMBERS),
        lambda search: search.predict(ROWS[:2]),
    ),
}
CASES |= {f"gram-{name}": (make, _entries) for name, make in GRAMS.items()}
CASES |= {f"gram-{name}-used": (partial(used, make, _entries), _entries) for name, make in GRAMS.items()}
CASES |= {f"dynamics-{name}": (make, _course) for name, make in DYNAMICS.items()}
CASES |= {f"dynamics-{name}-used": (partial(used, make, _course), _course) for name, make in DYNAMICS.items()}
CASES |= {f"error-{name}": (partial(raised, call), _kinds) for name, call in ERRORS.items()}
CASES |= {
    f"solution-{name}": (partial(wl.solve, ROWS @ ROWS.T, NUMBERS, ridge=0.5 * (name != "flow"), solver=it), _solved)
    for name, it in SOLVERS.items()
}


def answer(name, value):
    return np.asarray(CASES[name][1](value)).tolist()


def held(commit):
    with tarfile.open(RECORDS / f"{commit}.tar.xz") as archive:
        return list(json.load(archive.extractfile("./answers.json")))


def public_objects():
    """A class or a function may be pickled itself, as the `func` of a transformer or an argument of a task."""
    for name in wl.__all__:
        members = getattr(public(name), "__all__", None)
        yield from [f"{name}.{member}" for member in members] if members else [name]


def record(folder):
    answers = {}
    for name, (make, _) in CASES.items():
        try:
            data = pickle.dumps(make(), protocol=4)
            answers[name] = answer(name, pickle.loads(data))
        except Exception as error:
            print(f"Left out {name}: {error!r:.150}")
        else:
            (folder / f"{name}.pickle").write_bytes(data)
    (folder / "answers.json").write_text(json.dumps(answers))
    (folder / "public.pickle").write_bytes(pickle.dumps({name: public(name) for name in public_objects()}, protocol=4))
    joblib.dump(CASES["strays"][0](), folder / "strays.joblib")
    torch.save(CASES["twin"][0](), folder / "twin.pt")


if __name__ == "__main__":
    RECORDS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        (kept := Path("kept")).mkdir()
        record(kept)
        shutil.make_archive(RECORDS / sys.argv[1], "xztar", kept)
