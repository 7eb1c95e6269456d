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
from widelimit.empirical.datasets import Items
from widelimit.empirical.function import ModuleFunction, Output, call_arguments, picked
from widelimit.empirical.matrices import outputs_of
from widelimit.empirical.sample_parts import Parts

_SAMPLES_AT_ONCE = 2048
_REARRANGING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone", "ToCopy")


def labelled(name: str, data: object, classifier: nn.Module) -> ModuleRows:
    """From a pair (x, y), a Dataset or a DataLoader. Its samples are the inputs of a `LogOdds`."""
    parts = Parts.of(classifier)

    def arranged(inputs: object, labels: object) -> dict[str, object]:
        return {"inputs": inputs, "labels": _class_numbers(f"The labels of {name}", labels)}

    if is_dataset(data):
        return Items.of(name, data, lambda batch: arranged(*parts.split(batch)))
    if not (isinstance(data, Mapping) or (isinstance(data, tuple | list) and len(data) == 2)):
        raise WidelimitError(f"{name} must be a pair (x, y), a Dataset or a DataLoader, not a {type(data).__name__}.")
    return Bundle(Batch.of(name, arranged(*(parts.split(data) if isinstance(data, Mapping) else data))))


def _class_numbers(name: str, given: object) -> Array:
    """As integers, since floats would take the module's dtype, which may not hold them."""
    if given is None:
        raise WidelimitError(f'{name} are missing. A sample has its label after its inputs, or under the key "labels".')
    labels = np.asarray(given.detach().cpu().double() if isinstance(given, Tensor) else given)
    if labels.dtype.kind not in "biuf" or labels.shape[1:] not in ((), (1,)) or np.any(labels != np.rint(1.0 * labels)):
        raise WidelimitError(
            f"{name} must be one class number each, but have the shape {labels.shape} and begin "
            f"{labels.ravel()[:3].tolist()}."
        )
    return labels.astype(np.int64)


def _refuse_probabilities(outputs: Tensor) -> None:
    """Their values could be logits too, but the graph shows what made them."""
    node = outputs.grad_fn
    while node and node.name().startswith(_REARRANGING):
        node = node.next_functions[0][0]
    for function, inverse in (("Sigmoid", "logit"), ("Softmax", "log")):
        if node and node.name().startswith(function):
            raise WidelimitError(
                f"It returns probabilities, and not logits. Remove its {function}, or pass output=torch.{inverse}."
            )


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
        _refuse_probabilities(logits := picked(self.classifier(*args, **kwargs), self.output))
        return _log_odds(logits, labels)

    def doubts(self, name: str, samples: ModuleRows, memory: Memory) -> Array:
        """1 − p for each sample. It checks that the labels are classes of the module."""
        function, result = ModuleFunction.of(self.classifier, self.output, None), np.empty(len(samples))
        for block in spans(len(samples), _SAMPLES_AT_ONCE):
            for rows, group in samples[block].groups():
                logits = outputs_of(function, name, group["inputs"], memory)
                labels, classes = torch.from_numpy(group["labels"]), max(2, logits.shape[1])
                if len(wrong := labels[(labels < 0) | (labels >= classes)]):
                    raise WidelimitError(f"{name} has the label {wrong[0]}, but the module's are 0 to {classes - 1}.")
                result[block][rows] = torch.sigmoid(-_log_odds(torch.from_numpy(logits), labels))[:, 0].numpy()
        return result
