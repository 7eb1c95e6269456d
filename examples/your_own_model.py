"""Classify with the empirical NTK of an ordinary PyTorch model, which is never trained."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import widelimit as wl

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10))
digits = load_digits()
x, y = digits.images[:, None] / 16, digits.target  # channels first, as the model wants them

classifier = wl.KernelClassifier(wl.EmpiricalKernel(model)).fit(x[:1000], y[:1000])
accuracy = classifier.score(x[1000:], y[1000:])
print(f"Test accuracy: {accuracy:.1%}")
assert accuracy > 0.9
