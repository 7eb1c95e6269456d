"""The twins of branches, attention, tokens, graphs and the maps over positions."""

import copy
import math
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from any_architecture import any_network, any_samples
from torch.nn import functional

import widelimit as wl

WIDE, DRAWS = 256, 24
RELU, MEAN = wl.Relu(), wl.GlobalAvgPool()


def dense(width=WIDE):
    return wl.Dense(width, w_std=1.3, b_std=0.4)


def conv(kind=wl.Conv, size=2, **options):
    return kind(WIDE, size, w_std=1.3, b_std=0.4, **options)


def arrays(*shapes):
    rng = np.random.default_rng(3)
    return [rng.standard_normal(shape) for shape in shapes]


def graphs():
    weights = scipy.sparse.csr_array([[0, 2.0, 0], [0.5, 0, -1], [0, 0, 0]])
    return list(map(wl.Graph, arrays((4, 4), (3, 4), (2, 4)), [[(0, 1), (1, 2), (1, 3)], weights, [(0, 1)]]))


VECTORS, SEQUENCES, IMAGES = arrays(4, 4, 4), arrays((5, 4), (4, 4), (3, 4)), arrays((3, 4, 4), (3, 3, 4), (2, 3, 4))
TOKENS = [np.array(one) for one in ([0, 2, 2, 1], [2, 0, 1], [1, 2])]
SAMPLED = {
    "shortcut": ([dense(), wl.Residual(RELU, conv(stride=2), shortcut=wl.AvgPool(1, stride=2)), RELU, MEAN], SEQUENCES),
    "Sum": ([dense(), wl.Sum(wl.Serial(RELU, dense()), wl.Identity(), dense()), RELU], VECTORS),
    "Concat": ([dense(), wl.Concat(wl.Erf(), wl.Serial(wl.Dense(2 * WIDE, w_std=2), RELU))], VECTORS),
    "Product": ([dense(), wl.Product(wl.Erf(), dense())], VECTORS),
    "dilation": ([conv(dilation=2, padding=1), RELU, conv(size=3, stride=2), RELU, MEAN], SEQUENCES),
    "volumes": ([conv(), RELU, wl.SumPool((1, 2, 1), padding="same"), MEAN], arrays((2, 3, 2, 4), (2, 2, 2, 4))),
    "ConvTranspose": ([dense(), RELU, conv(wl.ConvTranspose, 3, stride=2), RELU, MEAN], SEQUENCES),
    "ConvLocal": ([conv(wl.ConvLocal, (2, 3), stride=(1, 2)), RELU, wl.GlobalSumPool()], IMAGES),
    "maps": ([dense(), wl.GaussianPool(2), RELU, wl.Resize(3), wl.AvgPool(2, padding=1), wl.Select(0, -1)], IMAGES),
    "Dropout": ([dense(), RELU, wl.Dropout(0.4), conv(), RELU, wl.Dropout(0.2), MEAN], [*SEQUENCES[1:], SEQUENCES[1]]),
    "tokens": ([wl.Embedding(3, 2 * WIDE), wl.Positions(0.7), RELU, MEAN], TOKENS),
    "Attention": (
        [dense(), wl.LayerNorm(), wl.Attention(WIDE - 1, heads=2, qk_std=2, w_std=1.2, b_std=0.3), MEAN],
        IMAGES,
    ),
    "causal": ([dense(), wl.Attention(WIDE, heads=1, qk_std=0.6, causal=True), wl.Select(1)], SEQUENCES),
    "Aggregate": ([dense(), wl.Aggregate(self_loops=False), RELU, wl.Aggregate(normalize="mean"), MEAN], graphs()),
    "gnn": (wl.gnn(1, width=WIDE).layers[:-1], graphs()),
}


def largest(x):
    return tuple(np.max([np.shape(getattr(one, "nodes", one)) for one in x], axis=0).tolist())


def sampled_kernels(module, x):
    """The NNGP and the NTK of one draw. Alternating signs cancel the products of two different outputs."""
    values, weights = module(x), list(module.parameters())
    projected = (values[:, ::2].sum(1) - values[:, 1::2].sum(1)) / math.sqrt(values.shape[1])
    gradients = [torch.autograd.grad(one, weights, retain_graph=True) for one in projected]
    rows = (torch.stack(parts).flatten(1) for parts in zip(*gradients, strict=True))
    return (values @ values.T).detach().numpy() / values.shape[1], sum(part @ part.T for part in rows).numpy()


@pytest.mark.parametrize("case", SAMPLED)
def test_sampled_twins_approach_the_exact_kernels(case):
    """Within 4 standard errors of the mean, plus a bias of 2 / width. That is under an eighth of each entry's scale."""
    layers, x = SAMPLED[case]
    net, ways = wl.Serial(*layers), ["ntk", "standard"] * DRAWS
    with torch.random.fork_rng():
        torch.manual_seed(0)
        modules = (wl.to_torch(net, largest(x), seed=seed, parametrization=way) for seed, way in enumerate(ways))
        nngp, ntk = np.array([sampled_kernels(module, x) for module in modules], float).swapaxes(0, 1)
    for draws, options in [(nngp, {"kind": "nngp"}), (ntk[::2], {}), (ntk[1::2], {"parametrization": "standard"})]:
        exact = wl.Kernel(net, engine="reference", **options)(x)
        scale = np.sqrt(np.outer(exact.diagonal(), exact.diagonal()))
        allowed = 4 * draws.std(axis=0, ddof=1) / math.sqrt(len(draws)) / scale + 2 / WIDE
        assert (np.abs(draws.mean(axis=0) - exact) <= allowed * scale).all()
        assert allowed.max() < 1 / 8


def blur(x, stride):
    taps = torch.arange(-stride, stride + 1.0, dtype=x.dtype)
    taps = torch.softmax(-(taps**2) / (2 * (stride / math.sqrt(2)) ** 2), 0)
    return functional.conv2d(x, torch.outer(taps, taps).expand(2, 1, -1, -1), None, stride, stride, groups=2)


IN_PYTORCH = {
    wl.AvgPool(3, stride=2, padding=1): lambda x: functional.avg_pool2d(x, 3, 2, 1),
    wl.AvgPool((3, 2), stride=1, padding="same"): lambda x: functional.avg_pool2d(
        functional.pad(x, (0, 1, 1, 1)), (3, 2), 1
    ),
    wl.SumPool((2, 4), padding=(0, 2)): lambda x: functional.avg_pool2d(x, (2, 4), None, (0, 2), divisor_override=1),
    wl.SumPool(3, stride=1, padding="circular"): lambda x: (
        9 * functional.avg_pool2d(functional.pad(x, (1,) * 4, "circular"), 3, 1)
    ),
    wl.GaussianPool(2): lambda x: blur(x, 2),
    wl.Resize((3, 4)): lambda x: functional.interpolate(x, (3, 4), mode="bilinear", antialias=True),
    wl.Resize((11, 13)): lambda x: functional.interpolate(x, (11, 13), mode="bilinear"),
    wl.Resize((3, 8), method="nearest"): lambda x: functional.interpolate(x, (3, 8), mode="nearest-exact"),
    wl.Select(slice(1, None, 2), -2): lambda x: x[:, :, 1::2, -2],
    wl.Select(3): lambda x: x[:, :, 3],
}


@pytest.mark.parametrize("layer", IN_PYTORCH, ids=repr)
def test_a_fixed_map_is_pytorchs_own_in_the_twin_and_in_the_kernel(layer):
    x = torch.from_numpy(*arrays((2, 2, 7, 9)))
    expected = IN_PYTORCH[layer](x)
    torch.testing.assert_close(wl.to_torch(layer, x.shape[1:], channels_first=True, dtype=x.dtype)(x), expected)
    found = wl.Kernel(wl.Serial(layer, wl.Dense(1)), kind="nngp").spatial(x.movedim(1, -1).numpy())
    np.testing.assert_allclose(found, np.einsum("acp,bcq->abpq", *[expected.flatten(2)] * 2) / 2, atol=1e-5)


@pytest.mark.parametrize("spatial", [(1,), (7,), (5, 6), (4, 3, 5)])
@pytest.mark.parametrize(("size", "stride", "padding", "gap"), [(3, 2, 2, 2), (1, 3, 1, 1), (2, 1, 1, 1), (4, 3, 2, 1)])
def test_convolutions_with_a_numeric_padding_are_pytorchs_own(spatial, size, stride, padding, gap):
    x, axes = torch.from_numpy(*arrays((2, 3, *spatial))), len(spatial)

    def twin(kind, padding=padding):
        layer = kind(4, size, stride=stride, padding=padding, dilation=gap, b_std=1)
        module = wl.to_torch(layer, x.shape[1:], parametrization="standard", channels_first=True, dtype=x.dtype)
        return module, *module.parameters()

    module, weight, bias = twin(wl.Conv)
    expected = getattr(functional, f"conv{axes}d")(x, weight, bias, stride, padding, gap)
    torch.testing.assert_close(module(x), expected)

    module, *local = twin(wl.ConvLocal)
    for own, shared in zip(local, (weight, bias), strict=True):
        own.data.copy_(shared)
    torch.testing.assert_close(module(x), expected)

    module, weight, bias = twin(wl.ConvTranspose, cropped := min(padding, (size - 1) // 2))
    weight = weight.transpose(0, 1).flip(list(range(2, 2 + axes)))
    expected = getattr(functional, f"conv_transpose{axes}d")(x, weight, bias, stride, cropped, dilation=gap)
    torch.testing.assert_close(module(x), expected)


def test_attention_is_pytorchs_own_with_tied_queries():
    x = torch.from_numpy(*arrays((2, 5, 3)))
    layer = wl.Attention(7, heads=2, qk_std=3, causal=True)
    module = wl.to_torch(layer, (5, 3), parametrization="standard", dtype=x.dtype)
    *inner, output = module.parameters()
    keys, values = ((x @ weight.T).view(2, 5, 2, 4).transpose(1, 2) for weight in inner)
    heads = functional.scaled_dot_product_attention(keys, keys, values, is_causal=True, scale=3 / 4)
    torch.testing.assert_close(module(x), heads.transpose(1, 2).flatten(2) @ output.T)


@pytest.mark.parametrize("inputs", ["arrays", "tokens", "graphs"])
@pytest.mark.parametrize("seed", range(6))
def test_any_network_has_its_count_either_channel_order_and_samples_that_stand_alone(seed, inputs):
    net, shape = any_network(seed, inputs, unequal=True)
    x = any_samples(4, shape, inputs, seed=seed, unequal=True)
    options = {"dtype": torch.float64, "parametrization": ("ntk", "standard", "lecun", "he", "torch")[seed % 5]}
    module = wl.to_torch(net, shape := largest(x), **options).eval()
    assert sum(p.numel() for p in module.parameters()) == net.parameter_count(shape)
    torch.testing.assert_close(module(x), torch.cat([module([one]) for one in x]))
    torch.testing.assert_close(pickle.loads(pickle.dumps(module))(x), module(x))
    first = wl.to_torch(net, (shape[-1], *shape[:-1]), channels_first=True, **options).eval()
    torch.testing.assert_close(first(x if inputs == "graphs" else [np.moveaxis(one, -1, 0) for one in x]), module(x))


@pytest.mark.parametrize("inputs", ["arrays", "tokens", "graphs"])
@pytest.mark.parametrize("seed", range(3))
def test_ntk_and_standard_are_one_function_and_empirical_ntk_takes_it(seed, inputs):
    net, shape = any_network(seed, inputs)
    net, x = wl.Serial(net, wl.Dense(1)), any_samples(3, shape, inputs)
    module, other = (
        wl.to_torch(net, shape, dtype=torch.float64, parametrization=p).eval() for p in ("ntk", "standard")
    )
    torch.testing.assert_close(module(x), other(x))
    expected = sampled_kernels(module, x)[1]
    if inputs == "graphs":
        pairs = [scipy.sparse.coo_array((np.ones(len(g.edges)), g.edges.T), (shape[0],) * 2).toarray() for g in x]
        x = np.stack([graph.nodes for graph in x]), np.stack([half + half.T for half in pairs])
        x = x if "Aggregate" in repr(net) else x[0]
    np.testing.assert_allclose(wl.empirical_ntk(module, x), expected, rtol=1e-9, atol=1e-12)


def test_a_released_network_takes_smaller_samples_with_their_own_padding():
    net, x = wl.Serial(wl.Conv(3, 3, stride=2), wl.Residual(RELU, wl.Conv(3)), wl.AvgPool(2)), arrays((9, 2), (4, 2))
    outputs = wl.to_torch(net, (9, 2))([torch.from_numpy(one) for one in x])
    for found, one in zip(outputs, x, strict=True):
        torch.testing.assert_close(found, wl.to_torch(net, one.shape)(one[None])[0])


def test_tokens_stay_exact_in_a_coarse_dtype():
    module = wl.to_torch(wl.Embedding(1000, 2), 2, dtype=torch.bfloat16)
    assert torch.equal(module([[997, 3]])[0], next(module.parameters())[[997, 3]])


def test_dropout_is_fresh_in_training_fixed_for_a_kernel_and_off_after_eval():
    module, x = wl.to_torch(wl.Serial(wl.Dense(20_000), wl.Dropout(0.25)), 2), [[1, 0.0], [1, -0.0], [0, 1], [2, 0]]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kept, again = module(x) != 0, module(x) != 0
    assert torch.equal(kept[0], kept[1])
    independent = torch.cat([kept[1:], again[1:]]).double()
    np.testing.assert_allclose(independent @ independent.T / 20_000, 0.75**2 + np.eye(6) * 0.75 * 0.25, atol=0.015)

    fixed, plain = wl.empirical_nngp(module, x), wl.empirical_nngp(copy.deepcopy(module).eval(), x)
    np.testing.assert_array_equal(wl.empirical_nngp(module, x), fixed)
    np.testing.assert_allclose(fixed, wl.Kernel(module._net, kind="nngp")(x), atol=0.02, rtol=0.04)
    np.testing.assert_allclose(plain, wl.Kernel(wl.Dense(1), kind="nngp")(x), atol=0.02, rtol=0.04)
    assert wl.EmpiricalKernel(module).fingerprint != wl.EmpiricalKernel(copy.deepcopy(module).eval()).fingerprint


TEXT, GRAPH = wl.transformer(1, vocabulary=3, width=8), wl.gnn(1, width=8)


@pytest.mark.parametrize(
    ("net", "shape", "x", "message"),
    [
        (TEXT, 3, [[0, 1], [0, 1, 3]], "Sample 1 .* the token 3 at position 2"),
        (TEXT, 3, torch.tensor([[0, 1.5]]), "the token 1.5"),
        (TEXT, 3, TOKENS, r"sample 0 .* has shape \(4,\). Build the network for the largest"),
        (TEXT, 3, [], "empty"),
        (TEXT, 3, [0, 1, 2], "same axes"),
        (TEXT, 3, 1, "same axes"),
        (GRAPH, (5, 4), SEQUENCES, "needs edges"),
        (GRAPH, (4, 4), graphs()[0], r"Pass \[graph\]"),
        (GRAPH, (4, 3), graphs(), "as many channels"),
        (GRAPH, (4, 1), [wl.Graph([[1]], [(0, 1)])], "Sample 0"),
        (GRAPH, (4, 1), (np.ones((2, 4, 1)), np.ones((4, 4))), r"must have shape \(2, 4, 4\)"),
        (wl.Serial(conv(), wl.Flatten()), (5, 4), SEQUENCES, "sample 1 .* Flatten takes only one size"),
        (conv(size=4, padding="valid"), (5, 4), SEQUENCES, "sample 2 .* larger than its input"),
        (wl.Serial(wl.Select(slice(-3, 3)), wl.Positions()), (5, 4), SEQUENCES, r"weights for \(1,\) positions"),
    ],
)
def test_mistakes_are_named(net, shape, x, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.to_torch(net, shape)(x)


@pytest.mark.parametrize(
    ("net", "x"), [(TEXT, TOKENS), (GRAPH, graphs()), (wl.Serial(conv(), MEAN, dense(1)), SEQUENCES)]
)
def test_the_empirical_kernels_take_graphs_and_unequal_sizes(net, x, tmp_path):
    module = wl.to_torch(net, largest(x), dtype=torch.float64)
    (nngp, ntk), kernel, y = sampled_kernels(module, x), wl.EmpiricalKernel(module), [1.0, -2.0, 0.5]
    np.testing.assert_allclose(wl.empirical_nngp(module, x), nngp)
    np.testing.assert_allclose(wl.empirical_ntk(module, x, x[1:]), ntk[:, 1:])
    np.testing.assert_allclose(wl.ntk_product(module, x, x, np.array(y)[:, None]).ravel(), ntk @ y)
    np.testing.assert_allclose(kernel.diag(x), ntk.diagonal())
    for order in ([0, 1, 2], [0, 2, 1]):
        stored = wl.gram(kernel, [x[at] for at in order], store=tmp_path)
        np.testing.assert_allclose(np.asarray(stored), ntk[np.ix_(order, order)], rtol=1e-5)
