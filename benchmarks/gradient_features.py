"""Gradient features of ResNet-18 beside an epoch of training, and of DistilBERT on sentences of unequal length."""

import argparse
import resource
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from measuring import in_new_process, print_header, print_row
from torch import nn
from torch.utils import data

import widelimit as wl

COLUMNS = 4096
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CLAUSES = [
    f"{subject} was {verdict}"
    for subject in ("the film", "her second novel", "dinner", "the long walk home", "this year's final")
    for verdict in ("wonderful", "a waste of time", "better than I had feared", "dull")
]


def epoch(module: nn.Module, loader: data.DataLoader) -> None:
    optimizer = torch.optim.SGD(module.parameters(), 0.01, momentum=0.9)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x).logits, y).backward()
        optimizer.step()


def peak() -> str:
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB"


def resnet(job: str, cifar: Path, count: int) -> tuple[float, str]:
    images, labels = wl.read(cifar, split="train")
    x = torch.tensor(images[:count]).permute(0, 3, 1, 2).contiguous().float().div_(64).sub_(2)
    y = torch.tensor(np.unique(labels[:count], return_inverse=True)[1])
    del images
    loader = data.DataLoader(data.TensorDataset(x, y), 128, shuffle=True)
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "num_labels": 10}
    module = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    calls = {
        "An epoch of SGD": partial(epoch, module, loader),
        "Features of one logit": lambda: wl.GradientFeatures(
            module, COLUMNS, output=lambda r: r.logits[:, 0]
        ).transform(loader),
        "`attribute`, for 100 images": partial(wl.attribute, module, loader, (x[:100], y[:100])),
        "Features of all ten logits": lambda: wl.GradientFeatures(module, COLUMNS).transform(loader),
    }
    start = time.perf_counter()
    calls[job]()
    return time.perf_counter() - start, peak()


def distilbert(count: int) -> tuple[object, ...]:
    random, tokenizer = np.random.default_rng(0), transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    sentences = [tokenizer(", and ".join(random.choice(CLAUSES, random.integers(1, 6))) + ".") for _ in range(count)]
    module, lengths = (
        transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT),
        [len(one["input_ids"]) for one in sentences],
    )
    loader = data.DataLoader(sentences, 32, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    start = time.perf_counter()
    columns = wl.GradientFeatures(module, COLUMNS).transform(loader)[:32]
    seconds, memory = time.perf_counter() - start, peak()
    exact = wl.empirical_ntk(module, next(iter(loader)))
    error = np.sqrt(np.mean((columns @ columns.T - exact) ** 2 / np.outer(exact.diagonal(), exact.diagonal())))
    return f"{count:,}", f"{min(lengths)} to {max(lengths)}", f"{seconds:.0f} s", memory, f"{error:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, help="the folder of CIFAR-10, for ResNet-18")
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--sentences", type=int, default=2000)
    arguments = parser.parse_args()
    if arguments.cifar:
        print_header("ResNet-18", "Images", "Time", "Against training", "Peak memory")
        jobs = {"An epoch of SGD": 1, "Features of one logit": 1, "`attribute`, for 100 images": 1}
        training = 0.0
        for job, share in (jobs | {"Features of all ten logits": 0.1}).items():
            seconds, memory = in_new_process(resnet, job, arguments.cifar, count := int(share * arguments.images))
            training = training or seconds / count
            print_row(job, f"{count:,}", f"{seconds:.0f} s", f"{seconds / count / training:.2f}", memory)
    if arguments.sentences:
        print_header("DistilBERT's sentences", "Tokens", "Time", "Peak memory", "Error on 32 of them")
        print_row(*in_new_process(distilbert, arguments.sentences))


if __name__ == "__main__":
    main()
