"""A user's classifier and its labelled samples, as the log-odds of each sample's own label."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from widelimit._util.checks import Array, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory
from widelimit._util.rows import ModuleRows, is_dataset
from widelimit.empirical.batches import Batch, ModuleInputs
from widelimit.empirical.bundle import Bundle
from widelimit.empirical.datasets import Items, split_label
from widelimit.empirical.function import ModuleFunction, Output, call_arguments, picked
from widelimit.empirical.matrices import outputs_of

_SAMPLES_AT_ONCE = 2048


def labelled(name: str, data: object) -> ModuleRows:
    """From a pair (x, y), a Dataset or a DataLoader. Its samples are the inputs of a `LogOdds`."""

    def arranged(batch: Any) -> dict[str, object]:
        inputs, labels = split_label(batch)
        if labels is None:
            raise WidelimitError(
                f'{name} has no labels. Give a pair (x, y), or samples that end in a label or have the key "labels".'
            )
        return {"inputs": inputs, "labels": labels}

    if is_dataset(data):
        return Items.of(name, data, arranged)
    if not (isinstance(data, Mapping) or (isinstance(data, tuple | list) and len(data) == 2)):
        raise WidelimitError(f"{name} must be a pair (x, y), a Dataset or a DataLoader, not a {type(data).__name__}.")
    return Bundle(Batch.of(name, arranged(data)))


def _logits(result: Any) -> Any:
    return getattr(result, "logits", result.get("logits", result) if isinstance(result, Mapping) else result)


def _log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """A single logit is that of class 1 against class 0."""
    labels = labels.reshape(-1, 1).long()
    logits = logits.reshape(len(labels), -1)
    if logits.shape[1] == 1:
        return logits * (2 * labels - 1)
    own = labels == torch.arange(logits.shape[1], device=logits.device)
    return logits.gather(1, labels) - logits.masked_fill(own, -torch.inf).logsumexp(1, keepdim=True)


class LogOdds(nn.Module):
    """log p / (1 − p), where p is the probability that the classifier gives to a sample's label."""

    def __init__(self, classifier: nn.Module, output: Output) -> None:
        super().__init__()
        self.classifier, self.output = classifier, _logits if output is None else output

    def forward(self, inputs: ModuleInputs, labels: Tensor) -> Tensor:
        args, kwargs = call_arguments(self.classifier, inputs)
        return _log_odds(picked(self.classifier(*args, **kwargs), self.output), labels)

    def doubts(self, name: str, samples: ModuleRows, memory: Memory) -> Array:
        """1 − p for each sample. It checks the labels and the logits."""
        function, result = ModuleFunction.of(self.classifier, self.output, None), np.empty(len(samples))
        for block in spans(len(samples), _SAMPLES_AT_ONCE):
            for rows, group in samples[block].groups():
                logits = outputs_of(function, name, group["inputs"], memory)
                labels = _checked_labels(name, group["labels"], logits)
                result[block][rows] = torch.sigmoid(-_log_odds(torch.from_numpy(logits), labels))[:, 0].numpy()
        return result


def _checked_labels(name: str, given: Any, logits: Array) -> Tensor:
    labels, classes = torch.as_tensor(given).detach().cpu().double(), max(2, logits.shape[1])
    if labels.numel() != len(logits):
        raise WidelimitError(f"The labels of {name} have shape {tuple(labels.shape)}. Give one class number each.")
    if len(wrong := labels[(labels != labels.round()) | (labels < 0) | (labels >= classes)]):
        raise WidelimitError(
            f"{name} has the label {wrong[0]:g}, but the module's classes are the numbers from 0 to {classes - 1}."
        )
    if logits.min() >= 0 and logits.shape[1] > 1 and np.allclose(logits.sum(axis=1), 1, rtol=0, atol=1e-5):
        raise WidelimitError(
            "The module returns probabilities, and not logits. Remove its softmax, or pass output=torch.log."
        )
    return labels
