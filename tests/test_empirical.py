"""The empirical kernels, against plain autograd on one sample and one output at a time."""

import copy
import subprocess
import sys
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from architectures import relative_error
from old_style import Cube
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import widelimit as wl
from widelimit.empirical import schedule


def by_autograd(call, parameters, count):
    """The full kernel, from `call(i)`: the outputs of sample i."""

    def gradient(value):
        parts = torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)
        return torch.cat([part.to_dense().flatten() for part in parts]).double()

    jacobians = torch.stack([torch.stack([gradient(value) for value in call(i).flatten()]) for i in range(count)])
    return torch.einsum("map,nbp->mnab", jacobians, jacobians).numpy()


def expected_for(module, x):
    trainable = [p for p in module.eval().parameters() if p.requires_grad]
    return by_autograd(lambda i: module(x[i : i + 1].clone()), trainable, len(x))


class Custom(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def slope(m, x):
    x = x.requires_grad_()
    return torch.autograd.grad(m.b(m.a(x).tanh()).sum(), x, create_graph=True)[0]


def partly_detached(m, x):
    with torch.no_grad():
        fixed = m.a(x)
    return m.b(m.a(x) * fixed)


def in_a_list():
    a, b = nn.Linear(20, 20), nn.Linear(20, 3)
    weights = [a.weight]
    return Custom(lambda m, x: b(functional.linear(x, weights[0]).tanh()), a=a, b=b)


def two(function):
    return Custom(function, a=nn.Linear(20, 20), b=nn.Linear(20, 3))


def frozen():
    module = two(lambda m, x: m.b(m.a(x).tanh()))
    module.a.weight.requires_grad_(False)
    return module


def tied_embedding():
    return Custom(lambda m, x: functional.linear(m.e(x).mean(1).tanh(), m.e.weight)[:, :3], e=nn.Embedding(40, 8))


def convolutions(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.AdaptiveAvgPool1d(3))


ROWS, TOKENS = (20,), "tokens"
MODULES = {
    "plain": (lambda: nn.Sequential(nn.ReLU(True), nn.Linear(20, 30), nn.ReLU(True), nn.Linear(30, 3)), ROWS),
    "shared": (lambda: nn.Sequential(*[nn.Linear(20, 20), nn.Tanh()] * 3, nn.Linear(20, 3)), ROWS),
    "frozen": (frozen, ROWS),
    "unused": (lambda: two(lambda m, x: (m.a(x), m.b(x))[1]), ROWS),
    "also elsewhere": (lambda: two(lambda m, x: m.b(m.a(x) * m.a.weight[0])), ROWS),
    "transposed": (lambda: two(lambda m, x: m.b(m.a(x).tanh() @ m.a.weight)), ROWS),
    "product": (lambda: two(lambda m, x: m.b(torch.addmm(m.a.bias, (x @ m.a.weight).tanh(), m.a.weight))), ROWS),
    "in a list": (in_a_list, ROWS),
    "no_grad inside": (lambda: two(partly_detached), ROWS),
    "own derivative": (lambda: two(slope), ROWS),
    "functional derivative": (lambda: two(lambda m, x: torch.func.grad(lambda z: m.b(m.a(z).tanh()).sum())(x)), ROWS),
    "own function": (lambda: two(lambda m, x: m.b(Cube.apply(m.a(x)))), ROWS),
    "branches": (lambda: two(lambda m, x: m.b(torch.stack([m.a(m.a(r)) if r[0] > 0 else r for r in x]))), ROWS),
    "distances": (lambda: two(lambda m, x: m.b(torch.cdist(x, m.a.weight) - m.a.bias)), ROWS),
    "squeezed": (lambda: nn.Sequential(nn.Linear(20, 1), Custom(lambda m, x: x.squeeze())), ROWS),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(20, 3)), ROWS),
    "sequence": (lambda: nn.Sequential(nn.Linear(30, 40), nn.LayerNorm(40), nn.Linear(40, 2)), (2, 30)),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 64, batch_first=True), (2, 4)),
    "recurrent": (lambda: Custom(lambda m, x: m.r(x)[0][:, -1], r=nn.LSTM(4, 3, batch_first=True)), (3, 4)),
    "1-D": (lambda: convolutions(nn.Conv1d(30, 40, 3, 2, 1, 2)), (7, 30)[::-1]),
    "2-D": (lambda: convolutions(nn.Conv2d(30, 40, (2, 3), (1, 2), (1, 0), (2, 1))), (30, 2, 5)),
    "3-D": (lambda: convolutions(nn.Conv3d(20, 40, 2)), (20, 2, 3, 3)),
    "same": (lambda: convolutions(nn.Conv2d(30, 40, (2, 3), padding="same")), (30, 2, 2)),
    "reflect": (lambda: convolutions(nn.Conv2d(30, 40, 3, padding=1, padding_mode="reflect")), (30, 2, 2)),
    "groups": (lambda: convolutions(nn.Conv2d(30, 40, 2, groups=2)), (30, 2, 3)),
    "wide, shared": (lambda: convolutions(*[nn.Conv1d(32, 32, 2, padding=1), nn.ReLU(True)] * 2), (32, 40)),
    "wide, strided": (lambda: convolutions(nn.Conv2d(2, 32, (2, 3), (1, 2), (1, 0), (2, 1))), (2, 9, 12)),
    "large image": (lambda: convolutions(nn.Conv2d(2, 3, 3), nn.MaxPool2d(2), nn.ConvTranspose2d(3, 2, 2)), (2, 9, 9)),
    "embedding": (lambda: convolutions(nn.Embedding(40, 8, padding_idx=1)), TOKENS),
    "sparse embedding": (lambda: convolutions(nn.Embedding(40, 8, sparse=True)), TOKENS),
    "tied embedding": (tied_embedding, TOKENS),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:The output has no gradient")
@pytest.mark.parametrize("case", MODULES)
def test_any_module_matches_autograd(case, monkeypatch):
    build, shape = MODULES[case]
    module = build().double()
    x = torch.randint(4, (5, 3)) if shape == TOKENS else torch.randn(5, *shape, dtype=torch.float64)
    before, weights = x.clone(), copy.deepcopy(module.state_dict())
    full, trace = wl.empirical_ntk(module, x, reduce="full"), wl.empirical_ntk(module, x[:2], x[1:], reduce="trace")
    monkeypatch.setattr(schedule, "_LARGEST_PASS", 0)  # a pass for each sample, so that the first is replayed
    replayed = wl.empirical_ntk(module, x, reduce="full")

    assert torch.equal(x, before)
    assert all(layer.training for layer in module.modules())
    assert all(type(p) is nn.Parameter and p.grad is None for p in module.parameters())
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    expected = expected_for(module, x)
    assert relative_error(full, expected) < 1e-12
    assert relative_error(replayed, expected) < 1e-12
    assert relative_error(trace, np.einsum("mnaa->mn", expected)[:2, 1:]) < 1e-12
    assert np.array_equal(full, full.transpose(1, 0, 3, 2))


@pytest.fixture
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_two_threads")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_float32_cnn_in_many_passes(layout, monkeypatch):
    layers = nn.Conv2d(3, 32, 3), nn.Tanh(), nn.Conv2d(32, 32, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4608, 4)
    module, x, runs = nn.Sequential(*layers), torch.randn(41, 3, 16, 16), []
    expected = expected_for(copy.deepcopy(module).double(), x.double())
    module.to(memory_format=layout).register_forward_hook(lambda *_: runs.append(None))
    monkeypatch.setattr(schedule, "_LARGEST_PASS", 10_000_000)  # two samples, and one is left over
    assert relative_error(wl.empirical_ntk(module, x, reduce="trace"), np.einsum("mnaa->mn", expected)) < 2e-6
    assert len(runs) < 12
    assert relative_error(wl.empirical_ntk(module, x, reduce="full"), expected) < 2e-6
    with ThreadPoolExecutor() as pool:
        assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 2


class SineInNumpy(torch.autograd.Function):
    @staticmethod
    def forward(x):
        result = torch.empty_like(x)
        np.sin(x.detach().numpy(), out=result.numpy())
        return result

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()

    @staticmethod
    def vmap(info, axes, x):
        return SineInNumpy.apply(x), axes[0]


@pytest.mark.parametrize("between", [SineInNumpy.apply, lambda x: x * torch.tensor([2.0]).add_(1)])
def test_what_a_list_of_operations_would_miss_runs_in_every_pass(between, monkeypatch):
    module, x = two(lambda m, x: m.b(between(m.a(x)))).double(), torch.randn(5, 20, dtype=torch.float64)
    monkeypatch.setattr(schedule, "_LARGEST_PASS", 0)
    assert relative_error(wl.empirical_ntk(module, x, reduce="full"), expected_for(module, x)) < 1e-12


@pytest.mark.usefixtures("_two_threads")
def test_a_bad_sample_in_a_late_pass_is_named(monkeypatch):
    monkeypatch.setattr(schedule, "_LARGEST_PASS", 0)
    with pytest.raises(wl.WidelimitError, match="index out of range"):
        wl.empirical_ntk(nn.Embedding(5, 3), [0, 1, 2, 3, 4, 0, 1, 7, 2, 3])


def test_outputs_are_differentiated_before_they_are_summed():
    module = Custom(lambda m, x: torch.cat([m.w * x, -m.w * x], 1), w=nn.Parameter(torch.ones(1)))
    assert wl.empirical_ntk(module, [[2], [3]], reduce="trace").tolist() == [[8, 12], [12, 18]]
    assert wl.empirical_ntk(module, [[2], [3]]).tolist() == [[4, 6], [6, 9]]
    assert wl.empirical_nngp(module, [[2]], [[3]], reduce="full").tolist() == [[[[6, -6], [-6, 6]]]]
    assert wl.empirical_nngp(module, [[2], [3]]).tolist() == [[4, 6], [6, 9]]


@pytest.mark.parametrize("reduce", ["full", "trace"])
@pytest.mark.parametrize("memory", ["45kB", "80kB", "300kB"])
def test_the_budget_changes_no_value(reduce, memory):
    module = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(24, 30), nn.Tanh(), nn.Linear(30, 3))
    x, reports = torch.randn(17, 2, 10, dtype=torch.float64), []
    expected = expected_for(module.double(), x)
    expected = expected if reduce == "full" else np.einsum("mnaa->mn", expected)
    options = {"reduce": reduce, "memory": memory}
    assert (
        relative_error(wl.empirical_ntk(module, x, **options, progress=lambda *r: reports.append(r)), expected) < 1e-12
    )
    assert relative_error(wl.empirical_ntk(module, x[4:], x[:11], **options), expected[4:, :11]) < 1e-12
    assert reports == sorted(reports)
    assert reports[-1][0] == reports[-1][1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_stays_inside_the_budget():
    program = """
import pathlib, torch, widelimit as wl
from torch import nn
module = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.Flatten(), nn.Linear(9216, 20))
x = torch.randn(150, 3, 16, 16)  # their Jacobians take 2.4 GB
wl.empirical_ntk(module, x[:2])
peak = lambda: int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = peak()
wl.empirical_ntk(module, x, memory="100MB")
print(peak() - before)
"""
    assert int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout) < 100e6


def test_batch_norm_and_dropout_are_evaluated_and_left_in_training_mode():
    module = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    x = torch.randn(6, 3)
    module(3 * x + 1)
    module[2].eval()
    mean = module[1].running_mean.clone()
    with torch.inference_mode():
        result = wl.empirical_ntk(module, x.numpy().astype(float), reduce="full")
    assert [layer.training for layer in module] == [True, True, False, True]
    assert torch.equal(mean, module[1].running_mean)
    assert relative_error(result, expected_for(module, x)) < 1e-5


def test_a_subset_of_the_parameters():
    module, x = frozen().double(), torch.randn(3, 20, dtype=torch.float64)
    results = [wl.empirical_ntk(module, x, parameters=p) for p in ("a", module.a, ["a.bias", module.a.weight])]
    module.requires_grad_(False).a.requires_grad_()
    for result in results:
        assert relative_error(result, np.einsum("mnaa->mn", expected_for(module, x)) / 3) < 1e-12


class Spread(nn.Linear):
    def forward(self, left, right, scale=1.0):
        return {"sum": scale * super().forward(left + right), "other": left}


class Whole(nn.Linear):
    def forward(self, batch):
        return None, super().forward(sum(batch.values() if isinstance(batch, dict) else batch))


def test_tuples_dicts_and_structured_outputs():
    a, b = np.random.default_rng(0).standard_normal((2, 4, 3))
    expected, named = (a + b) @ (a + b).T + 1, {"right": torch.tensor(b), "left": a.tolist()}
    for module, x, output in (
        (Spread(3, 2), (a, b), "sum"),
        (Spread(3, 2), UserDict(named), lambda result: result["sum"][:, 0]),
        (Whole(3, 2), (a, b), 1),
        (Whole(3, 2), named, -1),
    ):
        assert relative_error(wl.empirical_ntk(module, x, output=output), expected) < 1e-6
        assert relative_error(wl.empirical_ntk(wl.linearize(module, output=output), x), expected) < 1e-6
    assert relative_error(wl.empirical_ntk(Spread(3, 2), {**named, "scale": 2}, output="sum"), 4 * expected) < 1e-6


def test_the_two_sets_may_have_different_lengths():
    module = Custom(lambda m, x: m.a(m.e(x)).tanh().mean(1), e=nn.Embedding(50, 30), a=nn.Linear(30, 30)).double()
    short, long = torch.randint(5, (2, 2)), torch.randint(5, (3, 4))
    expected = by_autograd(lambda i: module([*short, *long][i][None]), list(module.parameters()), 5)
    assert relative_error(wl.empirical_ntk(module, short, long, reduce="full"), expected[:2, 2:]) < 1e-12


@pytest.mark.parametrize("family", ["ResNet", "Bert", "GPT2"])
def test_models_from_transformers(family):
    import transformers

    if family == "ResNet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 32], depths=[1, 1], layer_type="basic")
        module, x = transformers.ResNetForImageClassification(config), {"pixel_values": torch.randn(3, 3, 16, 16)}
    else:
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 30}
        config = transformers.AutoConfig.for_model(family.lower(), **sizes, pad_token_id=0)
        module, tokens = (
            transformers.AutoModelForSequenceClassification.from_config(config),
            torch.randint(1, 9, (3, 4)),
        )
        tokens[1, 2:] = 0
        x = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    result = wl.empirical_ntk(module, x, reduce="full", output="logits")
    module.eval()
    expected = by_autograd(
        lambda i: module(**{k: v[i : i + 1] for k, v in x.items()}).logits, [*module.parameters()], 3
    )
    assert relative_error(result, expected) < 1e-5


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (nn.Sequential(nn.BatchNorm1d(20, track_running_stats=False)), {}, r"Layer '0' \(BatchNorm1d\)"),
        (two(lambda m, x: m.b(x - x.mean(0))), {}, "depends on the rest of its batch"),
        (two(lambda m, x: m.b(x).sum()), {}, "depends on the rest of its batch"),
        (two(lambda m, x: m.b(functional.dropout(x))), {}, "random"),
        (two(lambda m, x: {"u": m.a(x), "v": m.b(x)}), {}, "keys 'u', 'v'.*output="),
        (two(lambda m, x: {"u": m.a(x)}), {"output": "w"}, "has no 'w'"),
        (two(lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=False))), {}, "checkpointing"),
        (two(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True)), {}, "checkpointing"),
        (Custom(lambda m, x: functional.dropout(x) @ m.w, w=nn.Parameter(torch.zeros(20))), {}, "random"),
        (two(lambda m, x: m.b(x - x.mean(0) / 4)).half(), {}, "depends on the rest of its batch"),
        (nn.Embedding(5, 3), {"x1": [0, 1, 7, 2]}, "index out of range"),
        (Spread(3, 2), {"x1": dict.fromkeys(["left", "right", "label"], np.ones((2, 3)))}, "label"),
        (two(lambda m, x: m.b(x) / 0), {}, "NaN"),
        (two(lambda m, x: m.b(x * 1e30)), {}, "overflow"),
        (nn.Linear(20, 2), {"output": 0}, "give a function"),
        (nn.Linear(19, 2), {}, "fails on these inputs"),
        (nn.LazyLinear(2), {}, "no weights yet"),
        (nn.Tanh(), {}, "no parameter"),
        (wl.mlp(1), {}, "to_torch"),
        (nn.Linear(20, 2), {"parameters": "weigh"}, "no parameter or layer"),
        (nn.Linear(20, 2), {"reduce": "sum"}, "reduce must be"),
        (nn.Linear(20, 2), {"memory": 100}, "needs .* of memory"),
        (nn.Linear(20, 10**5), {"reduce": "full"}, "needs .* of memory"),
        (nn.Linear(20, 2), {"x2": (np.ones((2, 20)), np.ones((3, 20)))}, "same number of samples"),
    ],
)
def test_mistakes_are_named(module, options, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.empirical_ntk(module, **{"x1": torch.linspace(-2, 2, 60).view(3, 20), **options})


@pytest.mark.parametrize("solver", [wl.Cholesky(), wl.ConjugateGradient(), wl.Boosting(tol=1e-6), wl.GradientFlow()])
def test_the_kernel_is_a_snapshot_that_every_solver_takes(solver, tmp_path):
    module, x, y = frozen().double(), torch.randn(12, 20, dtype=torch.float64), np.arange(12.0)
    kernel, matrix = wl.EmpiricalKernel(module), np.einsum("mnaa->mn", expected_for(module, x)) / 3
    nn.init.zeros_(module.b.weight)
    expected = np.linalg.solve(matrix + np.eye(12), y)
    assert relative_error(kernel.diag(x), np.diag(matrix)) < 1e-12
    assert relative_error(wl.solve(wl.gram(kernel, x), y, ridge=1, solver=solver).coef, expected) < 1e-4
    model = wl.KernelRegressor(kernel, ridge=1, solver=solver, fit_intercept=False, store=tmp_path).fit(x.numpy(), y)
    assert relative_error(model.predict(x[:3].numpy()), matrix[:3] @ expected) < 1e-4


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, lambda x: {"x": x}])
def test_a_store_tells_modules_and_inputs_apart(form, tmp_path):
    def stored(scale, x):
        module = Custom(lambda m, x: m.w * x.sum(1) * scale, w=nn.Parameter(torch.ones(1)))  # only a closure differs
        return np.asarray(wl.gram(wl.EmpiricalKernel(module), form(x), form(x[:1]), store=tmp_path))

    x = np.array([[1.0], [2.0]])
    for scale, inputs, folders in ((1, x, 1), (1, x, 1), (3, x, 2), (3, 2 * x, 3)):
        np.testing.assert_allclose(stored(scale, inputs), scale**2 * inputs * inputs[0])
        assert len(list(tmp_path.glob("*/manifest.json"))) == folders


@pytest.mark.parametrize("case", ["plain", "shared", "frozen", "in a list", "attention", "recurrent", "embedding"])
def test_a_linearization_is_the_first_order_model(case):
    build, shape = MODULES[case]
    module = build().double().eval()
    x = torch.randint(2, 9, (4, 3)) if shape == TOKENS else torch.randn(4, *shape, dtype=torch.float64)
    linear, start = wl.linearize(module), module(x.clone()).detach()
    torch.testing.assert_close(linear(x.clone()), start)
    assert relative_error(wl.empirical_ntk(linear, x), wl.empirical_ntk(module, x)) < 1e-12
    with torch.no_grad():
        for own, original in zip(linear.parameters(), (p for p in module.parameters() if p.requires_grad), strict=True):
            step = torch.randn_like(own)
            own += step
            original += 1e-7 * step
    torch.testing.assert_close(linear(x.clone()) - start, (module(x.clone()) - start) / 1e-7, rtol=1e-4, atol=1e-4)


def test_a_cache_in_the_module_stays_empty_and_a_stale_one_gives_a_warning():
    module = Custom(lambda m, x: x @ m.cache.setdefault("w", 2 * m.w) + m.b, w=nn.Parameter(torch.ones(2)), cache={})
    module.b = nn.Parameter(torch.ones(1))
    assert wl.empirical_ntk(module, [[1.0, 2.0]]) == 21
    wl.linearize(module)(torch.ones(1, 2))
    assert not module.cache
    module(torch.ones(1, 2))
    with pytest.warns(UserWarning, match="such as w"):
        wl.empirical_ntk(module, [[1.0, 2.0]])


def test_a_snapshot_outlasts_pruning_and_new_layers():
    module, x = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(3, 6)
    kernel, linear, matrix, outputs = (
        wl.EmpiricalKernel(module),
        wl.linearize(module),
        wl.empirical_ntk(module, x),
        module(x),
    )
    fingerprint = kernel.fingerprint
    prune.l1_unstructured(module[0], "weight", 0.5)
    nn.utils.parametrizations.weight_norm(module[2])
    module[1] = nn.Tanh()
    changed = module(x)
    assert np.array_equal(kernel(x), matrix)
    assert kernel.fingerprint == fingerprint
    torch.testing.assert_close(linear(x), outputs)
    assert torch.equal(module(x), changed)


def test_tokens_beside_whole_numbers_and_a_recurrent_layer_in_float32():
    module = Custom(lambda m, pair: m.e(pair[0]) + m.a(pair[1]), e=nn.Embedding(3, 1), a=nn.Linear(1, 1))
    assert wl.empirical_ntk(module, ([0, 1], [[2], [3]])).tolist() == [[6, 7], [7, 11]]
    module, x = MODULES["recurrent"][0](), torch.randn(2, 3, 4)
    torch.testing.assert_close(wl.linearize(module)(x), module(x))
