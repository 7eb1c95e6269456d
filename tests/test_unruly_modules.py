"""Modules that write to their tensors or take derivatives themselves, against plain autograd on a deep copy."""

import copy
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from architectures import relative_error
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import widelimit as wl
from widelimit import function_space
from widelimit._util import blas

pytestmark = pytest.mark.filterwarnings("ignore:The output has no gradient")


class Writing(nn.Module):
    """`write(self, x)` runs before the layers."""

    def __init__(self, write):
        super().__init__()
        self.a, self.b, self.write = nn.Linear(4, 30).double(), nn.Linear(30, 2).double(), write
        self.register_buffer("gain", torch.ones(()).double())
        self.loose, self.held, self.log = torch.ones(()).double(), [(torch.ones(()).double(),)], defaultdict(list, x=[])

    def forward(self, x):
        with torch.no_grad():
            self.write(self, x)
        return self.b(self.a(x).tanh()) * self.gain * self.loose * self.held[0][0]


class Slope(Writing):
    def forward(self, x):
        return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0][:, :2]


class Curvature(Slope):
    def forward(self, x):
        return torch.autograd.grad(super().forward(x)[:, 0].sum(), x, create_graph=True)[0][:, :2]


class SlopeIfAsked(Slope):
    def forward(self, x):
        return super().forward(x) if x.requires_grad else Writing.forward(self, x)


class OwnSlope(Slope):
    def forward(self, x):
        return super().forward(x.requires_grad_())


def limit_norms(m, x):
    m.a.weight.data = torch.renorm(m.a.weight.data, 2, 0, 0.25)


def binarize_inputs(m, x):
    x.data = x.data.sign()


def through_numpy(m, x):
    m.b.bias.detach().numpy()[:] *= 2


WRITES = {
    "in place": lambda m, x: m.a.weight.div_(2),
    "data assigned": limit_norms,
    "data in place": lambda m, x: m.b.weight.data.mul_(3),
    "data of a view": lambda m, x: m.b.weight[0].data.mul_(3),
    "data of the input": binarize_inputs,
    "out": lambda m, x: torch.mul(m.b.weight, 2, out=m.b.weight),
    "item": lambda m, x: m.a.bias.__setitem__(0, m.a.bias[0] + 1),
    "new storage": lambda m, x: m.a.bias.set_(2 * m.a.bias),
    "numpy": through_numpy,
    "buffer": lambda m, x: m.gain.add_(1),
    "loose tensors": lambda m, x: (m.loose.add_(1), m.held[0][0].mul_(3)),
    "log": lambda m, x: m.log["x"].append(x),
}
MODULES = {name: lambda write=write: Writing(write) for name, write in WRITES.items()}
MODULES |= {"slope": lambda: Slope(lambda m, x: None), "curvature": lambda: Curvature(limit_norms)}
X = torch.from_numpy(np.random.default_rng(0).standard_normal((5, 4)))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def first_calls(module, x):
    """The outputs and the Jacobians, each sample on a copy of its own."""
    values, jacobians = [], []
    for row in x:
        own = copy.deepcopy(module)
        values.append(own(row[None].clone().requires_grad_(row.is_floating_point())).flatten())
        gradients = (
            torch.autograd.grad(value, [*own.parameters()], retain_graph=True, materialize_grads=True)
            for value in values[-1]
        )
        jacobians.append(torch.stack([torch.cat([part.flatten() for part in parts]) for parts in gradients]))
    return torch.stack(values).detach().numpy(), torch.stack(jacobians).numpy()


def contents(module):
    tensors = [*module.state_dict().values(), module.loose, module.held[0][0]]
    return [value.tolist() for value in tensors], len(module.log["x"]), [p.grad for p in module.parameters()]


@pytest.mark.parametrize("case", MODULES)
def test_every_run_starts_from_the_module_as_it_was_and_leaves_it_so(case):
    module, x = MODULES[case](), X.clone().requires_grad_()
    before, (values, jacobians) = contents(module), first_calls(module, X)
    full = np.einsum("map,nbp->mnab", jacobians, jacobians)
    kernel = wl.EmpiricalKernel(module, reduce="trace")
    fingerprint = kernel.fingerprint

    assert relative_error(wl.empirical_ntk(module, x, reduce="full"), full) < 1e-12
    assert relative_error(wl.empirical_nngp(module, x), values @ values.T / 2) < 1e-12
    for inputs in (x, X.numpy()):
        assert relative_error(np.asarray(wl.gram(kernel, inputs)), np.einsum("mnaa->mn", full)) < 1e-12
    realized = function_space.realization(module)
    assert max(relative_error(realized(x), values) for _ in range(2)) < 1e-12
    dynamics = wl.Dynamics.of_module(module, x, np.ones((5, 2)))
    assert relative_error(dynamics.predict(x, time=0).mean, values) < 1e-12

    assert contents(module) == before
    assert kernel.fingerprint == fingerprint
    assert torch.equal(x, X)
    assert x.grad is None


@pytest.mark.parametrize("case", MODULES)
def test_the_linearization_of_such_a_module(case):
    module = MODULES[case]()
    before, (values, jacobians) = contents(module), first_calls(module, X)
    linear, step = wl.linearize(module), torch.randn(jacobians.shape[-1], dtype=torch.float64)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(linear.parameters()) + step, linear.parameters())
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            found = linear(X.clone().requires_grad_())
        assert relative_error(found.detach().numpy(), values + jacobians @ step.numpy()) < 1e-12
    expected = np.einsum("map,nap->mn", jacobians, jacobians)
    assert relative_error(wl.empirical_ntk(linear, X, reduce="trace"), expected) < 1e-12
    assert contents(module) == before


@pytest.mark.parametrize("kind", [Slope, OwnSlope])
def test_a_store_and_a_loss_surface_of_a_derivative_under_no_grad(tmp_path, kind):
    module = kind(lambda m, x: None)
    values, jacobians = first_calls(module, X)
    directions = np.eye(2, jacobians.shape[-1])
    with torch.no_grad():
        matrix = np.asarray(wl.gram(wl.EmpiricalKernel(module, reduce="trace"), X, store=tmp_path))
        loss = function_space.loss_surface(module, X, np.zeros((5, 2)), [0], [0], directions=directions)
    assert relative_error(matrix, np.einsum("map,nap->mn", jacobians, jacobians)) < 1e-12
    np.testing.assert_allclose(loss, [[np.square(values).mean()]], rtol=1e-12)


def test_a_store_tells_apart_modules_that_use_torch_func(tmp_path):
    def stored(scale):
        class Jacobian(nn.Linear):  # scale · W, so the kernel is scale² for each of its entries
            def forward(self, x):
                return torch.func.vmap(torch.func.jacrev(lambda row: scale * nn.Linear.forward(self, row)))(x)

        torch.manual_seed(0)
        return np.asarray(wl.gram(wl.EmpiricalKernel(Jacobian(4, 2).double()), X, store=tmp_path))

    for scale in (2.0, 3.0, 2.0):
        np.testing.assert_allclose(stored(torch.tensor(scale)), np.full((5, 5), scale**2))
    assert len(list(tmp_path.glob("*/manifest.json"))) == 2


def test_an_embedding_that_limits_its_norms():
    module, tokens = nn.Embedding(6, 3, max_norm=0.5).double(), torch.tensor([[0, 1], [1, 5], [2, 2]])
    module, before = nn.Sequential(module, nn.Tanh()), module.weight.detach().clone()
    jacobians = first_calls(module, tokens)[1]
    expected = np.einsum("map,nap->mn", jacobians, jacobians)
    assert relative_error(wl.empirical_ntk(module, tokens, reduce="trace"), expected) < 1e-12
    assert torch.equal(module[0].weight, before)


def interrupt(m, x):
    m.a.weight.div_(2)
    raise KeyboardInterrupt


class WritingLate(Writing):
    def forward(self, x):
        result = super().forward(x)
        with torch.no_grad():
            self.b.weight.div_(2)
        return result


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Writing(interrupt), KeyboardInterrupt, None),
        (lambda: Writing(lambda m, x: (m.a.weight.div_(2), 1 / 0)), wl.WidelimitError, "division by zero"),
        (lambda: Writing(lambda m, x: m.a.bias.sub_(m.a(x).mean(0))), wl.WidelimitError, "rest of its batch"),
        (lambda: WritingLate(lambda m, x: None), wl.WidelimitError, "cannot differentiate.*inplace"),
    ],
)
def test_a_failure_leaves_the_module_as_it_was(build, error, message):
    module = build()
    before = contents(module)
    with pytest.raises(error, match=message):
        wl.empirical_ntk(module, X)
    assert contents(module) == before


def test_the_callers_gradient_flag_reaches_the_module(tmp_path):
    module, x, y = SlopeIfAsked(lambda m, x: None), X.clone().requires_grad_(), np.arange(5.0)
    values, slopes = first_calls(module, X)
    plain = Writing(module.write)
    plain.load_state_dict(module.state_dict())
    rows = {True: slopes.reshape(5, -1), False: first_calls(plain, X)[1].reshape(5, -1)}
    kernel, inputs = wl.EmpiricalKernel(module, reduce="trace"), {True: x, False: X.clone()}
    assert relative_error(function_space.realization(module)(x), values) < 1e-12
    assert relative_error(wl.Dynamics.of_module(module, x, np.ones((5, 2))).predict(x, time=0).mean, values) < 1e-12
    for old in (True, False):
        model = wl.KernelRegressor(kernel, ridge=0.5, fit_intercept=False).fit(inputs[old], y)
        inverse = np.linalg.inv(rows[old] @ rows[old].T + 0.5 * np.eye(5))
        for new in (True, False):
            cross, prior = rows[new] @ rows[old].T, np.vecdot(rows[new], rows[new])
            with torch.no_grad():
                stored = np.asarray(wl.gram(kernel, inputs[new], inputs[old][:], store=tmp_path))
            assert relative_error(stored, cross) < 1e-12
            mean, std = model.predict(inputs[new], return_std=True, noise=False)
            np.testing.assert_allclose(mean, cross @ inverse @ y, rtol=1e-8)
            np.testing.assert_allclose(std, model.scale_ * np.sqrt(prior - np.vecdot(cross @ inverse, cross)))
    assert x.grad is None


def test_an_ordinary_module_stays_vectorized_on_inputs_that_require_a_gradient():
    module, calls = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2).double()), []
    module.register_forward_hook(lambda *_: calls.append(1))
    x = torch.randn(50, 4, dtype=torch.float64)
    expected = (x.relu() @ x.relu().T + 1).numpy()
    assert relative_error(wl.empirical_ntk(module, x.requires_grad_()), expected) < 1e-12
    assert len(calls) < 12


@pytest.mark.parametrize("preprocess", [None, wl.Standardize()])
@pytest.mark.parametrize("kernel", [wl.Rbf(1.0), wl.EmpiricalKernel(nn.Linear(4, 1).double())])
def test_an_estimator_takes_samples_that_require_a_gradient(kernel, preprocess):
    model, x = wl.KernelRegressor(kernel, ridge=0.1, preprocess=preprocess), X.clone().requires_grad_()
    expected = model.fit(X.numpy(), X[:, 0]).predict(X.numpy())
    np.testing.assert_allclose(model.predict(x), expected)
    np.testing.assert_allclose(model.fit(x, X[:, 0]).predict(x), expected)


class Product(nn.Module):
    """a · b · x. `keep(b)` makes what it holds beside b, and `run(self)` runs first and may give a further factor."""

    def __init__(self, keep, run, *, helper=False):
        super().__init__()
        self.a, self.b, self.run = nn.Parameter(torch.ones(4, 4).double()), nn.Parameter(X[:4].clone()), run
        self.kept = SimpleNamespace(value=keep(self.b)) if helper else keep(self.b)

    @property
    def alias(self):
        return self.kept.value if isinstance(self.kept, SimpleNamespace) else self.kept

    def forward(self, x):
        factor = self.run(self)
        return x @ self.a @ self.b @ (torch.eye(4).double() if factor is None else factor)


def halve_alias(m):
    m.alias[:] *= 0.5


def halve_and_read(m):
    m.b.data.div_(2)
    return m.alias


CALLS = {
    "ntk": lambda module: wl.empirical_ntk(module, X),
    "kernel": lambda module: wl.EmpiricalKernel(module)(X),
    "nngp": lambda module: wl.empirical_nngp(module, X),
    "linearize": lambda module: wl.linearize(module)(X),
    "hessian": lambda module: function_space.hessian(module, X, X),
}


@pytest.mark.parametrize("helper", [False, True])
@pytest.mark.parametrize(
    ("keep", "run"),
    [
        (lambda b: b.data, halve_alias),
        (lambda b: b.detach()[1], halve_alias),
        (lambda b: b.detach().numpy(), halve_alias),
        (lambda b: nn.Buffer(b.data), halve_alias),
        (lambda b: b.data, lambda m: m.alias.data.div_(2)),
        (lambda b: b.data, halve_and_read),
    ],
)
def test_a_write_to_shared_memory_is_refused_and_leaves_no_trace(keep, run, helper):
    module = Product(keep, run, helper=helper)
    for call in CALLS.values():
        with pytest.raises(wl.WidelimitError, match="memory that 'b' shares"):
            call(module)
        assert torch.equal(module.b, X[:4])


@pytest.mark.parametrize("helper", [False, True])
@pytest.mark.parametrize("keep", [lambda b: b.data, lambda b: b.T, lambda b: b[1].expand(4, 4)])
def test_an_alias_that_is_only_read(keep, helper):
    module = Product(keep, lambda m: m.alias, helper=helper)
    gradients = (torch.autograd.grad(value, [module.a, module.b], retain_graph=True) for value in module(X).flatten())
    jacobian = torch.stack([torch.cat(parts).flatten() for parts in gradients]).view(5, -1)
    for subject in (module, wl.linearize(module)):
        found = wl.empirical_ntk(subject, X, reduce="trace")
        assert relative_error(found, (jacobian @ jacobian.T).numpy()) < 1e-12


def test_weights_side_by_side_in_one_vector_are_no_aliases():
    module = MODULES["in place"]()
    jacobians = first_calls(module, X)[1].reshape(5, -1)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(module.parameters()).detach(), module.parameters())
    assert relative_error(wl.empirical_ntk(module, X, reduce="trace"), jacobians @ jacobians.T) < 1e-12


def test_a_parameter_that_forward_makes_is_refused_where_its_share_would_be_lost():
    module = Writing(lambda m, x: setattr(m.b, "weight", nn.Parameter(m.b.weight.data.clamp(-0.1, 0.1))))
    before, (values, jacobians) = contents(module), first_calls(module, X)
    for name in CALLS.keys() - {"nngp", "hessian"}:
        with pytest.raises(wl.WidelimitError, match=r"new parameter 'b\.weight' \(of Linear\).*\.data"):
            CALLS[name](module)
    first_layer = jacobians[..., :150].reshape(5, -1)
    assert relative_error(wl.empirical_ntk(module, X, parameters="a"), first_layer @ first_layer.T / 2) < 1e-12
    assert relative_error(wl.empirical_nngp(module, X), values @ values.T / 2) < 1e-12
    assert contents(module) == before
    with pytest.raises(wl.WidelimitError, match=r"new parameter 'late'.*once first"):
        wl.empirical_ntk(Writing(lambda m, x: setattr(m, "late", nn.Parameter(torch.ones(1)))), X)


class Pair(nn.Linear):
    def forward(self, left, right):
        return super().forward(left + (sum(right.values()) if isinstance(right, dict) else right))


def test_a_batch_from_a_data_loader():
    other = X.flip(0).square()
    for module, samples, inputs in (
        (Pair(4, 2), TensorDataset(X, other), X + other),
        (Pair(4, 2), [(a, {"b": b}) for a, b in zip(X, other, strict=True)], X + other),
        (nn.Linear(4, 2), TensorDataset(X), X),
    ):
        (batch,) = DataLoader(samples, batch_size=5)
        assert isinstance(batch, list)
        kernel, expected = wl.EmpiricalKernel(module.double()), (inputs @ inputs.T + 1).numpy()
        assert relative_error(wl.empirical_ntk(module, batch), expected) < 1e-12
        assert relative_error(np.asarray(wl.gram(kernel, batch)), expected) < 1e-12


@pytest.mark.parametrize("samples", [list(X), [X[0], X[1, :3]]])
def test_a_list_of_samples_is_not_taken_for_a_batch(samples):
    with pytest.raises(wl.WidelimitError, match="stack them"):
        wl.empirical_ntk(nn.Linear(4, 2), samples)


@pytest.mark.parametrize("second", [None, "the same", "others"])
def test_blas_never_gets_all_the_samples_at_once(monkeypatch, second):
    module, x, heights = nn.Linear(4, 3).double(), torch.randn(11, 4, dtype=torch.float64), []
    x2, matmul = {"the same": x, "others": X}.get(second), np.matmul
    monkeypatch.setattr(blas, "_MOST_ROWS", 4)
    monkeypatch.setattr(np, "matmul", lambda a, b, out: heights.append(len(a)) or matmul(a, b, out=out))
    found = wl.empirical_nngp(module, x, x2, reduce="trace")
    assert relative_error(found, (module(x) @ module(x if x2 is None else x2).T).detach().numpy()) < 1e-14
    assert max(heights) == 4
    assert second or np.array_equal(found, found.T)
