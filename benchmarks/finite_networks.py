"""Finite networks against their limit, a dense NTK beside PyTorch's recipe, and models from `transformers`."""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from engine.empirical import COLUMNS, race
from measuring import in_new_process, print_header, print_row, time_and_memory
from sklearn.datasets import load_digits
from torch import nn

import widelimit as wl

STEPS = 200
SENTENCES = [
    f"{subject} was {verdict}{ending}"
    for subject in ("The film", "Her second novel", "Dinner", "The long walk home", "This year's final")
    for verdict in ("wonderful", "a waste of time", "better than I had feared", "dull")
    for ending in (".", ", and everyone said so.")
]


def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def digits_task() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    pixels, labels = load_digits(return_X_y=True)
    x = (pixels - pixels.mean()) / pixels.std()
    return x[:16], 2.0 * (labels[:16] % 2) - 1, x[16:32]


def trained(module: nn.Module, x: np.ndarray, y: np.ndarray, rate: float) -> nn.Module:
    optimizer, targets = torch.optim.SGD(module.parameters(), rate), torch.tensor(y).float()
    for _ in range(STEPS):
        optimizer.zero_grad()
        ((module(x)[:, 0] - targets).square().sum() / 2).backward()
        optimizer.step()
    return module


def widths() -> None:
    (x, y, new), net = digits_task(), wl.mlp(2)
    kernel, rate = wl.Kernel(net), wl.Dynamics(net, x, y).max_rate / 4
    print_header(
        "Width", "Empirical NTK's error", "× √width", "Drift in training", "From the limit", "From `of_module`"
    )
    for width in (64, 128, 256, 512, 1024, 2048, 4096):
        runs = []
        for seed in range(8):
            module = wl.to_torch(net.with_width(width), 64, seed=seed)
            before, start = wl.empirical_ntk(module, x), wl.function_space.realization(module)
            limit = start(new)[:, 0] + wl.Dynamics(net, x, y - start(x)[:, 0], rate=rate).predict(new, STEPS).mean
            own = wl.Dynamics.of_module(module, x, y, rate=rate).predict(new, STEPS).mean
            outputs = trained(module, x, y, rate)(new)[:, 0].detach().numpy()
            gaps = [wl.function_space.seminorm(outputs - predicted) for predicted in (limit, own)]
            runs.append([distance(before, kernel(x)), distance(wl.empirical_ntk(module, x), before), *gaps])
        error, drift, *gaps = np.sqrt(np.mean(np.square(runs), axis=0))
        print_row(
            f"{width:,}", f"{error:.1%}", f"{error * width**0.5:.1f}", f"{drift:.2%}", *(f"{g:.4f}" for g in gaps)
        )


def ensemble(count: int = 200) -> None:
    (x, y, new), net = digits_task(), wl.mlp(2, width=512)
    rate = wl.Dynamics(net, x, y).max_rate / 4
    modules = (trained(wl.to_torch(net, 64, seed=seed), x, y, rate) for seed in range(count))
    outputs = np.array([module(new)[:, 0].detach().numpy() for module in modules])
    predicted = wl.Dynamics(net, x, y, rate=rate).predict(new, STEPS)
    scores = (outputs.mean(axis=0) - predicted.mean) / predicted.std * math.sqrt(count)
    ratios = outputs.std(axis=0, ddof=1) / predicted.std
    print(f"\n{count} networks: the mean is off by {np.sqrt(np.mean(scores**2)):.2f} standard errors (RMS),")
    print(f"at most {np.abs(scores).max():.2f}. Their spread is {ratios.min():.2f} to {ratios.max():.2f} of the")
    print(f"predicted one, {ratios.mean():.3f} on average; one ratio's standard error is {(2 * count) ** -0.5:.2f}.")


def speed() -> None:
    """The recipe takes minutes here, so this is not among the comparisons of `engine/empirical.py`."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    print_header(*COLUMNS)
    race("784-1024-1024-10", module, torch.randn(1000, 784), rounds=1)


def foreign(name: str, cifar: Path) -> tuple[str, ...]:
    import transformers

    torch.manual_seed(0)
    if name == "ResNet-18":
        sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "num_labels": 10}
        module = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
        x = {"pixel_values": torch.tensor(wl.read(cifar, split="test")[0][:200]).permute(0, 3, 1, 2) / 255}
    else:
        module = transformers.AutoModelForSequenceClassification.from_pretrained(name)
        x = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    kernel, seconds, memory = time_and_memory(lambda: wl.empirical_ntk(module, x, reduce="trace", memory="4GB"))

    rows, expected = [0, 7, len(kernel) - 1], np.zeros((3, 3))
    logits = [module.eval()(**{key: value[[row]] for key, value in x.items()}).logits[0] for row in rows]
    for values in zip(*logits, strict=True):
        parts = (torch.autograd.grad(value, list(module.parameters()), retain_graph=True) for value in values)
        gradients = torch.stack([torch.cat([part.flatten() for part in one]) for one in parts]).double()
        expected += (gradients @ gradients.T).numpy()
    difference = np.abs(kernel[np.ix_(rows, rows)] - expected).max() / expected.max()
    return name, f"{len(kernel)}", f"{seconds:.0f} s", f"{memory / 1e9:.1f} GB", f"{difference:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["widths", "ensemble", "speed", "models"])
    parser.add_argument("--cifar", type=Path, help="the folder of CIFAR-10, for ResNet-18")
    arguments = parser.parse_args()
    for part in (widths, ensemble, speed):
        if arguments.only in (None, part.__name__):
            part()
    if arguments.only in (None, "models"):
        print_header("Model", "Samples", "Time", "Peak memory", "Difference from autograd")
        for name in ["ResNet-18"] * bool(arguments.cifar) + [
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        ]:
            print_row(*in_new_process(foreign, name, arguments.cifar))


if __name__ == "__main__":
    main()
