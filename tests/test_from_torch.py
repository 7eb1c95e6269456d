"""`from_torch` against the modules' own kernels, and everything that it must refuse or report."""

import copy
import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from architectures import relative_error
from torch import nn
from torch.nn import functional as f

import widelimit as wl

IMAGES = torch.tensor(np.random.default_rng(0).standard_normal((3, 2, 7, 6)))
ROWS = IMAGES.flatten(1)[:, :20]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


class Net(nn.Module):
    """`function(x, *parts)`, whose layers have the paths parts.0, parts.1 and so on."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ParameterList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def names(net):
    return " ".join(type(layer).__name__ for layer in net.layers)


def standard_ntk(net, x):
    return wl.Kernel(net, parametrization="standard")(x)


def conv(*args, **settings):
    return nn.Conv2d(2, 3, *args, **settings)


def then(function):
    return Net(lambda x, layer: function(layer(x)), conv(2))


# With one layer of weights the NTK does not depend on them, so it tests every position's place exactly.
GEOMETRIES = {
    "strides": lambda: conv((3, 2), stride=(2, 3), padding=(2, 1), dilation=(2, 1)),
    "same": lambda: conv((2, 3), padding="same", dilation=(3, 1), bias=False),
    "circular": lambda: conv(3, padding=1, padding_mode="circular"),
    "circular strides": lambda: conv((3, 4), stride=2, padding=1, padding_mode="circular"),
    "uneven zeros": lambda: nn.Sequential(nn.ZeroPad2d((0, 2, 1, -1)), conv(3, stride=2)),
    "transposed": lambda: nn.ConvTranspose2d(2, 3, (3, 2), stride=2, padding=(1, 0), output_padding=1, dilation=(1, 2)),
    "pools": lambda: then(lambda h: f.avg_pool2d(f.avg_pool2d(h, 3, 1, 1), 2, (2, 1), 0, True, False, 1)),
    "adaptive": lambda: then(lambda h: f.adaptive_avg_pool2d(h, (3, 2))),
    "resized": lambda: then(lambda h: f.interpolate(f.interpolate(h, (7, 8), mode="bilinear"), scale_factor=(2, 1))),
    "indexed": lambda: then(lambda h: -h.permute(0, 2, 3, 1)[:, 1:-1, ::2, 1:].movedim(-1, 1)[:, :, -1]),
    "repeated": lambda: then(lambda h: f.adaptive_avg_pool2d(h, (12, 5))),
    "factors": lambda: Net(lambda x, a: -0.3 * f.avg_pool2d(a(x / 4), 2) * torch.full((3, 1, 1), 5.0), conv(2)),
    "scaled weights": lambda: Net(lambda x, a: f.conv2d(x, a.weight / 3, a.bias * -0.6, 2), conv(2)),
    "scaled bias": lambda: Net(lambda x, a: f.conv2d(x, a.weight) / 3 + 2 * a.bias[:, None, None], conv(2)),
    "scaled positions": lambda: Net(lambda x, a, p: a(x) * 2 + p / 3, conv(2), torch.randn(3, 6, 5)),
    "one axis": lambda: then(lambda h: f.avg_pool1d(h.sum(2), 2, 1)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", GEOMETRIES)
def test_positions_go_where_pytorch_puts_them(name):
    def both_ends(x, body):
        h = body(x).flatten(2)
        return torch.cat([h.flatten(1), h.sum(-1)], 1)

    module = Net(both_ends, GEOMETRIES[name]()).double()
    ntk = standard_ntk(wl.from_torch(module, IMAGES), IMAGES.movedim(1, -1))
    assert relative_error(ntk, wl.empirical_ntk(module, IMAGES)) < 1e-5


@pytest.mark.parametrize(
    ("module", "shape", "last"),
    [
        (
            Net(lambda x, a: a(x).mean((2, 3, 4)), nn.Conv3d(2, 3, 2, padding=1)),
            (2, 3, 4, 3),
            lambda x: x.movedim(1, -1),
        ),
        (Net(lambda x, a: a(x.transpose(1, 2))[..., 0], nn.Conv1d(4, 3, 2)), (5, 4), lambda x: x),
        (Net(lambda x, a: a(x[:, None]).flatten(1), nn.Conv1d(1, 3, 2)), (5,), lambda x: x[..., None]),
        (Net(lambda x, w, b: (x @ w.T + b).mean(1), torch.eye(4).cos() - 0.9, torch.zeros(4)), (4, 4), lambda x: x),
        (Net(lambda x, a: torch.addmm(a.bias, x, a.weight.T, beta=3, alpha=0.5), nn.Linear(4, 3)), (4,), lambda x: x),
    ],
)
def test_the_layers_show_which_axis_has_the_channels(module, shape, last):
    x = torch.randn(3, *shape)
    assert relative_error(standard_ntk(wl.from_torch(module, x), last(x)), wl.empirical_ntk(module, x)) < 1e-5


def test_a_text_cnn_may_take_the_channels_for_an_axis():
    def forward(x, words, *filters):
        plane = words(x).unsqueeze(1)
        return torch.cat([one(plane).relu().squeeze(3).mean(2) for one in filters], 1)

    filters = nn.Conv2d(1, 5, (2, 64)), nn.Conv2d(1, 7, (3, 64), (2, 1), (1, 0), bias=False)
    module, tokens = Net(forward, nn.Embedding(4, 64), *filters), torch.tensor([[0, 1, 2, 3], [2, 1, 0, 0]])
    branches = [wl.Conv(5, 2, padding="valid"), wl.Conv(7, 3, stride=2, padding=1)]
    for number, one in enumerate(filters):
        w_std, b_std = (float(part.detach().square().mean().sqrt()) for part in (one.weight, filters[0].bias))
        layer = replace(branches[number], w_std=w_std * one.weight[0].numel() ** 0.5, b_std=b_std * (not number))
        branches[number] = wl.Serial(layer, wl.Relu(), wl.GlobalAvgPool())
    expected = standard_ntk(wl.Serial(wl.Embedding(4, 64), wl.Concat(*branches)), tokens)
    assert relative_error(standard_ntk(wl.from_torch(module, tokens), tokens), expected) < 1e-4


@pytest.mark.parametrize(
    "function",
    [
        lambda h: torch.sin(3 * h) / 2,
        lambda h: 2 * h * torch.sigmoid(1.7 * h),
        lambda h: h * (h / 3),
        lambda h: h.relu() ** 2,
        lambda h: f.softplus(h, 3),
        lambda h: f.celu(h, 0.4),
        f.logsigmoid,
        f.glu,
    ],
)
def test_activations_keep_their_factors(function):
    """Each output has weights of its own, so the NTK of their sum is the sum of theirs."""
    x, module = torch.tensor([[1.0, 0.0], [0.6, -1.1]]), Net(lambda x, a: function(a(x)), nn.Linear(2, 200_000))
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.5)
    net, outputs = wl.from_torch(module, x), module(x).detach()
    gradients = [torch.autograd.grad(module(row).sum(), list(module.parameters())) for row in x]
    jacobian = torch.stack([torch.cat([part.flatten() for part in parts]) for parts in gradients])
    for rows, exact in ((outputs, wl.Kernel(net, kind="nngp")(x)), (jacobian, standard_ntk(net, x))):
        assert relative_error(exact, (rows @ rows.T / outputs.shape[1]).numpy()) < 0.02


@pytest.mark.filterwarnings("ignore:The network differs")
@pytest.mark.parametrize("gain", [0, 0.5])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_a_normalization_keeps_its_gain(norm, gain):
    module = nn.Sequential(nn.Linear(20, 8), changed(norm(8), lambda it: it.weight.fill_(gain)))
    net = wl.from_torch(module, ROWS, replace=norm is nn.BatchNorm1d)
    np.testing.assert_allclose(wl.Kernel(net, kind="nngp").diag(ROWS), gain**2)


def test_small_embeddings_keep_their_size():
    module, tokens = changed(nn.Embedding(2, 4000), lambda it: it.weight.mul_(0.02)), [[0], [1]]
    with pytest.warns(UserWarning, match="size 0.02"):
        net = wl.from_torch(module, tokens, replace=True)
    np.testing.assert_allclose(wl.Kernel(net, kind="nngp").spatial(tokens)[..., 0, 0], 4e-4 * np.eye(2), rtol=0.05)


def linears(*sizes):
    return [nn.Linear(*pair) for pair in sizes]


def preactivated(width):
    def forward(x, stem, first, second, shortcut, head):
        h = stem(x)
        h = h + 0.5 * first(f.gelu(h))
        h = shortcut(f.avg_pool2d(h, 2)) - second(f.avg_pool2d(h.relu(), 2))
        return head(f.adaptive_avg_pool2d(h.tanh_(), 1)).flatten(1)

    sizes = [(2, width, 3), (width, width, 3, 1, 1), *[(width, width, 1)] * 3]
    return Net(forward, *(nn.Conv2d(*size) for size in sizes))


def densely_connected(width):
    def forward(x, stem, *rest):
        features = [stem(x)]
        for layer in rest[:-1]:
            features.append(layer(f.relu(torch.cat(features, 1), inplace=True)))
        return rest[-1](torch.cat(features, 1).sin())

    return Net(forward, *linears((20, 2 * width), (2 * width, width), (3 * width, width), (4 * width, width)))


def crossed(width):
    """No nesting of branches has this graph."""

    def forward(x, a, b, c, d, e, norm, head):
        first = a(x)
        second = b(first.relu())
        left, right = (c(first.abs()) + second).chunk(1, 1)[0], d(second * second.sigmoid())
        gate, value = e(norm(left + right)).chunk(2, -1)
        return head(gate.erf() * value)

    layers = linears((20, width), *[(width, width)] * 3, (width, 2 * width))
    return Net(forward, *layers, nn.LayerNorm(width), nn.Linear(width, width))


def of_tokens(width):
    def forward(x, words, places, hidden, head):
        return head(hidden(1.5 * words(x) + places(torch.arange(x.shape[1]))).relu().mean(1))

    return Net(forward, nn.Embedding(4, width), nn.Embedding(9, width), *linears(*[(width, width)] * 2))


@pytest.mark.parametrize(
    ("build", "x", "width"),
    [
        (preactivated, np.random.default_rng(1).standard_normal((8, 2, 5, 5)), 128),
        (densely_connected, np.random.default_rng(2).standard_normal((24, 20)), 192),
        (crossed, np.random.default_rng(3).standard_normal((24, 20)), 256),
        (of_tokens, np.random.default_rng(4).integers(0, 4, (24, 3)), 256),
    ],
)
def test_both_kernels_are_the_mean_over_fresh_initializations(build, x, width):
    """The NTK's mean over outputs is that of a random unit mix of them, so four mixes stand for all.

    Orthogonal weights of a fixed size have the same limit as Gaussian ones, and far less noise.
    """
    module, x, nngps, ntks = build(width), torch.tensor(x), [], []
    for _ in range(16):
        for weight in (one.detach() for one in module.parameters() if one.min() != one.max()):
            size = 0.3 if weight.ndim == 1 else 1 if len(weight) < width else (2 / weight[0].numel()) ** 0.5
            (nn.init.normal_ if weight.ndim == 1 else nn.init.orthogonal_)(weight)
            weight *= size / weight.square().mean().sqrt()
        mixes = f.normalize(torch.randn(width, 4), dim=0)
        nngps.append(wl.empirical_nngp(module, x))
        ntks.append(wl.empirical_ntk(module, x, output=lambda outputs, mixes=mixes: outputs @ mixes))
    net, last = wl.from_torch(module, x), x.movedim(1, -1)
    for draws, exact in ((nngps, wl.Kernel(net, kind="nngp")(last)), (ntks, standard_ntk(net, last))):
        mean = np.mean(draws, 0)
        assert mean.trace() == pytest.approx(exact.trace(), rel=0.04)  # its standard error is 0.3% to 2%
        assert np.abs(mean - exact).max() < 0.1 * exact.max()


def test_spreads_dropout_and_blank_biases():
    module = nn.Sequential(nn.Linear(20, 4000), nn.Dropout(0.25), nn.LeakyReLU(0.1), nn.Linear(4000, 50))
    nn.init.normal_(module[3].weight, std=0.1), nn.init.zeros_(module[3].bias)
    first, activation, dropout, last = wl.from_torch(module, ROWS).layers
    assert (first.w_std, first.b_std, last.w_std) == pytest.approx((3**-0.5, 60**-0.5, 40**0.5), rel=0.02)
    assert (activation, dropout, last.b_std) == (wl.LeakyRelu(0.1), wl.Dropout(0.25), 1e-10)
    assert names(wl.from_torch(module.eval(), ROWS)) == "Dense LeakyRelu Dense"


@pytest.mark.parametrize("parametrization", ["ntk", "standard"])
def test_a_twin_reads_back_with_the_sizes_that_its_weights_have_now(parametrization):
    def network(w_std):
        block = wl.Residual(wl.Attention(256, w_std=0.5), shortcut=wl.ConvLocal(256, 2, w_std=1.5, b_std=0.5))
        return wl.Serial(wl.Embedding(9, 256), wl.Positions(2), block, wl.Rff(), wl.Flatten(), wl.Dense(9, w_std=w_std))

    twin, tokens = wl.to_torch(network(1), 3, parametrization=parametrization), [[0, 1, 2], [2, 1, 1]]
    changed(twin.layers[-1], lambda last: last.weight.mul_(3))
    assert relative_error(wl.Kernel(wl.from_torch(twin, tokens))(tokens), wl.Kernel(network(3))(tokens)) < 0.1


def test_a_deep_densenet_does_not_unfold():
    def forward(x, stem, *layers):
        features = [stem(x)]
        for layer in layers:
            features.append(layer(torch.cat(features, 1).relu()))
        return features[-1]

    module = Net(forward, *linears((20, 4), *((4 * count, 4) for count in range(1, 16))))
    assert wl.from_torch(module, ROWS).parameter_count(20) == sum(weight.numel() for weight in module.parameters())


def test_a_sum_is_mended_once_for_all_its_uses():
    def forward(x, *layers):
        for layer in layers:
            x = x + layer(x.relu())
        return x

    with pytest.warns(UserWarning, match="shortcut"):
        net = wl.from_torch(Net(forward, *linears(*[(20, 20)] * 16)), ROWS, replace=True)
    assert repr(net).count("Dense") == 16 + 2  # before the first Relu, and on the first shortcut


def changed(layer, change):
    with torch.no_grad():
        change(layer)
    return layer


def twice(layer, again=lambda layer: layer):
    return nn.Sequential(layer, nn.ReLU(), again(layer))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def square(**settings):
    return nn.Conv2d(4, 4, 3, padding=1, **settings)


def after_a_convolution(layer):
    return nn.Sequential(nn.Conv2d(2, 4, 3), layer)


@pytest.mark.parametrize(
    ("make", "message", "relative"),
    [
        (lambda: nn.MaxPool2d(2), "maximum", "AvgPool"),
        (lambda: nn.BatchNorm2d(4), "over the batch", "LayerNorm"),
        (lambda: nn.LayerNorm(4), "just the channels", "LayerNorm"),
        (
            lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), changed(nn.GroupNorm(1, 4), lambda it: it.bias.add_(2))),
            "bias other than 0",
            "GlobalAvgPool LayerNorm",
        ),
        (lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False), "count_include_pad", "AvgPool"),
        (lambda: nn.AvgPool2d(2, ceil_mode=True), "ceil_mode", "AvgPool Select AvgPool"),
        (lambda: nn.AdaptiveAvgPool2d(3), "unequal size", "Resize"),
        (lambda: nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), "another way", "Resize"),
        (lambda: nn.Dropout2d(), "another way", "Dropout"),
        (lambda: nn.Hardswish(), "lacks", "Silu"),
        (lambda: nn.Softmax(1), "softmax", ""),
        (lambda: square(groups=2), "groups", "Conv"),
        (lambda: square(padding_mode="reflect"), "reflect", "AvgPool Conv"),
        (lambda: square().requires_grad_(False), "frozen", "Conv"),
        (lambda: changed(square(), lambda it: it.bias.fill_(0.1)), "randomly drawn", "Conv"),
        (lambda: nn.utils.parametrizations.weight_norm(square()), "other parameters", "Conv"),
        (lambda: twice(square()), "shares its weights", "Conv Relu Conv"),
        (lambda: twice(square(), copy.deepcopy), "shares its weights", "Conv Relu Conv"),
        (lambda: nn.Sequential(nn.ReLU(), nn.Tanh()), "Gaussian", "Relu Conv Tanh"),
        (lambda: nn.Sequential(nn.ReLU(), nn.ReLU()), "another Relu", "Relu"),
        (lambda: nn.Sequential(changed(square(bias=False), lambda it: it.weight.zero_()), nn.ReLU()), "zeros", "Conv"),
        (lambda: Net(lambda x: x * torch.arange(4)), "factors that differ", "Polynomial"),
        (lambda: Net(torch.mul, torch.tensor(0.1)), "trained gain", "Polynomial"),
        (lambda: Net(lambda x: x + 1), "adds a term", ""),
        (lambda: Net(lambda x: x.detach()), "gradients", ""),
        (lambda: Net(Reversed.apply), "gradients", ""),
        (lambda: Net(lambda x: x.cumsum(2)), "cumsum", ""),
        (lambda: Net(lambda x: x + x.relu()), "correlated", "Residual"),
        (lambda: Net(lambda x, g: (x.relu() + g(x.relu())).relu(), square()), "shortcut", "Relu Residual Relu"),
    ],
)
def test_what_has_no_limit_is_named_or_replaced(make, message, relative):
    module = after_a_convolution(make())
    with pytest.raises(wl.ArchitectureError, match=rf"'1[.\w]*' \(\w+\) .*{message}.*replace=True"):
        wl.from_torch(module, IMAGES)
    with pytest.warns(UserWarning, match=rf"{message}.*'1[.\w]*'") as caught:
        assert names(wl.from_torch(module, IMAGES, replace=True)) == f"Conv {relative}".strip()
    assert len(caught) == 1


@pytest.mark.parametrize("function", [lambda h: h.roll(1, 0).flatten(1), lambda h: h.flip(3), lambda h: h.mT])
def test_the_result_must_keep_its_order(function):
    with pytest.raises(wl.ArchitectureError, match="another order"):
        wl.from_torch(then(function), IMAGES)


def test_attention_becomes_its_relative():
    mask, attention = nn.Transformer.generate_square_subsequent_mask(7), nn.MultiheadAttention(6, 2, batch_first=True)
    module = Net(lambda x, attend: attend(x, x, x, attn_mask=mask)[0][:, -1], attention)
    with pytest.warns(UserWarning, match="becomes Attention.*'parts.0'"):
        net = wl.from_torch(module, IMAGES[:, 0], replace=True)
    assert (names(net), net.layers[0].heads, net.layers[0].causal) == ("Attention Dense Select", 2, True)


def overwrites_a_view(x):
    flat = x.flatten(1)
    x.relu_()
    return flat


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Linear(4, 2), "neither the channels"),
        (nn.PixelShuffle(2), "pixel_shuffle"),
        (Net(lambda x: x - x.mean(0, keepdim=True)), "whole axes"),
        (Net(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()), "positions differ"),
        (Net(lambda x, g: x + g(x).flip(2), square()), "different samples or positions"),
        (Net(lambda x: torch.cat([x, x], 2)), "other than the channels"),
        (Net(lambda x: x.flatten(1)[:, :7]), "same positions and channels"),
        (Net(overwrites_a_view), "in place"),
        (Net(lambda x: x if x.sum() > 0 else -x), "branch on the values"),
    ],
)
def test_what_has_no_relative_is_an_error_anyway(layer, message):
    with pytest.raises(wl.ArchitectureError, match=re.escape(message)) as caught:
        wl.from_torch(after_a_convolution(layer), IMAGES, replace=True)
    assert "'1'" in str(caught.value) or "torch.export" in str(caught.value)


def test_the_module_the_example_and_the_generator_are_unchanged():
    def forward(x, layers):
        layers.last_input = x
        return layers(x.abs_() + torch.randn(1))

    module = Net(forward, nn.Sequential(conv(3), nn.BatchNorm2d(3), nn.Dropout())).double()
    state, generator, x = copy.deepcopy(module.state_dict()), torch.get_rng_state(), IMAGES.clone()
    with torch.inference_mode(), pytest.warns(UserWarning, match="differs"):
        wl.from_torch(module, x, replace=True)
    torch.testing.assert_close((module.state_dict(), torch.get_rng_state(), x), (state, generator, IMAGES))
    assert all(layer.training and not hasattr(layer, "last_input") for layer in module.modules())
    assert all(weight.grad is None for weight in module.parameters())


def test_resnet_18_gives_a_compiled_kernel():
    import transformers

    sizes = {"depths": [2] * 4, "hidden_sizes": [8, 16, 32, 64], "embedding_size": 8, "layer_type": "basic"}
    module = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, num_labels=10))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        net = wl.from_torch(module, {"pixel_values": torch.ones(1, 3, 32, 32)}, replace=True)
    (message,) = (str(one.message) for one in caught)
    assert all(word in message for word in ("resnet.embedder.pooler", "BatchNorm2d", "shortcut"))
    assert names(net) == "Conv LayerNorm Relu AvgPool " + "Residual Relu " * 8 + "GlobalAvgPool Dense"
    assert wl.Kernel(net, parametrization="standard").path((32, 32, 3)).startswith("compiled")
