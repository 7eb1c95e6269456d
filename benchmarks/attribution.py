"""`attribute` beside TRAK (the package traker), by the linear datamodeling score and by time."""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from measuring import print_header, print_row
from scipy.stats import rankdata
from torch import nn

import widelimit as wl

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
EPOCHS, HALVES, MODELS, TESTS, COLUMNS = 10, 48, 4, 500, 4096
TRAK_BATCH = 1000  # it draws its projection again for each batch, so a large one is in its favour
CACHE = Path("build/attribution")


class Task(NamedTuple):
    first: str
    second: str
    size: int


TUNING = Task("airplane", "automobile", 2000)  # the default ridge was chosen on this one alone
TASKS = [Task("cat", "dog", 5000), Task("deer", "horse", 2000)]
Data = tuple[torch.Tensor, torch.Tensor]


def two_classes(cifar: Path, task: Task, split: str, count: int) -> Data:
    images, labels = wl.read(cifar, split=split)
    names = np.array(CLASSES)[labels] if labels.dtype.kind in "iu" else labels
    rows = np.flatnonzero(np.isin(names, task[:2]))[:count]
    x = torch.tensor(images[rows]).permute(0, 3, 1, 2).contiguous() / 64 - 2
    return x, torch.tensor(names[rows] == task.second).long()


def small_cnn() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]

    head = nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 2)
    return nn.Sequential(*stage(3, 16), *stage(16, 32), *stage(32, 64), *head)


def trained(name: str, seed: int, x: torch.Tensor, y: torch.Tensor) -> nn.Module:
    torch.manual_seed(seed)
    module, path = small_cnn(), CACHE / f"{name}-{seed}.pt"
    if not path.exists():
        module.to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(module.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
        steps = EPOCHS * -(-len(x) // 50)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, steps, cycle_momentum=False)
        for rows in (rows for _ in range(EPOCHS) for rows in torch.randperm(len(x)).split(50)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(module.state_dict(), path)
    module = small_cnn()
    module.load_state_dict(torch.load(path))
    return module.eval()


@torch.no_grad()
def log_odds(module: nn.Module, x: torch.Tensor, y: torch.Tensor) -> np.ndarray:
    return (module(x).diff()[:, 0] * (2 * y - 1)).numpy()


class Experiment:
    """The models to explain, and those that were trained again on random halves."""

    def __init__(self, cifar: Path, task: Task) -> None:
        self.train, self.test = two_classes(cifar, task, "train", task.size), two_classes(cifar, task, "test", TESTS)
        (x, y), name = self.train, "-".join(map(str, task))
        self.modules = [trained(name, HALVES + at, x, y) for at in range(MODELS)]
        self.halves = np.random.default_rng(0).permuted(np.tile(np.arange(task.size) % 2 == 0, (HALVES, 1)), axis=1)
        retrained = (trained(name, at, x[half], y[half]) for at, half in enumerate(self.halves))
        self.outcomes = np.array([log_odds(module, *self.test) for module in retrained])

    def correlations(self, scores: np.ndarray) -> np.ndarray:
        """Spearman's, for each test image. Their mean is the linear datamodeling score."""
        a, b = (rankdata(values, axis=0) - (HALVES + 1) / 2 for values in (self.halves @ scores.T, self.outcomes))
        return (a * b).sum(0) / np.sqrt((a * a).sum(0) * (b * b).sum(0))


def trak(modules: list[nn.Module], train: Data, test: Data, columns: int) -> np.ndarray:
    from trak import TRAKer

    with tempfile.TemporaryDirectory() as folder:
        options = {"device": "cpu", "use_half_precision": False, "logging_level": logging.ERROR, "proj_dim": columns}
        tracer = TRAKer(small_cnn(), "image_classification", len(train[0]), folder, **options)
        for number, module in enumerate(modules):
            tracer.load_checkpoint(module.state_dict(), number)
            for batch in zip(*(part.split(TRAK_BATCH) for part in train), strict=True):
                tracer.featurize(batch, num_samples=len(batch[0]))
        tracer.finalize_features()
        for number, module in enumerate(modules):
            tracer.start_scoring_checkpoint("test", module.state_dict(), number, len(test[0]))
            tracer.score(test, num_samples=len(test[0]))
        return np.array(tracer.finalize_scores("test")).T


def compare(cifar: Path) -> None:
    print_header("Task", "Tool", "Columns", "Score", "Time")
    for task in TASKS:
        run, name = Experiment(cifar, task), f"{task.first} or {task.second}, {task.size:,} images"

        def ours(*data: object, columns: int) -> np.ndarray:
            return wl.attribute(*data, n_features=columns)

        # TRAK has no ridge by default, so it does best with far fewer columns than images.
        for tool, columns in [(ours, COLUMNS), (trak, COLUMNS), (ours, 512), (trak, 512)]:
            start = time.perf_counter()
            scores = tool(run.modules, run.train, run.test, columns=columns)
            seconds, score = time.perf_counter() - start, run.correlations(scores).mean()
            print_row(
                name, "TRAK" if tool is trak else "`attribute`", f"{columns:,}", f"{score:.3f}", f"{seconds:.1f} s"
            )


def ridges(cifar: Path) -> None:
    run = Experiment(cifar, TUNING)
    print_header("Ridge", "One model", f"{MODELS} models")
    for ridge in (0.01, 0.1, 1, 3, 10, 30, 100, 1000):
        scores = (wl.attribute(modules, run.train, run.test, ridge=ridge) for modules in (run.modules[0], run.modules))
        print_row(ridge, *(f"{run.correlations(one).mean():.3f}" for one in scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, required=True, help="the folder of CIFAR-10")
    parser.add_argument("--ridges", action="store_true", help="try several on the tuning task instead")
    arguments = parser.parse_args()
    (ridges if arguments.ridges else compare)(arguments.cifar)


if __name__ == "__main__":
    main()
