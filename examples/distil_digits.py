"""Data set distillation: learn ten images, one per digit, on which kernel regression classifies the rest."""

import torch
from sklearn.datasets import load_digits

import widelimit as wl

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
x, y = pixels / 8 - 0.6, torch.eye(10, dtype=torch.float64)[labels] - 0.1
train, test, kernel = slice(0, 1200), slice(1200, None), wl.Kernel(wl.mlp(2))
support = x[:10].clone().requires_grad_()  # the first ten images are the digits 0 to 9


def outputs(rows):
    return kernel.torch(x[rows], support) @ torch.linalg.solve(kernel.torch(support) + 1e-3 * torch.eye(10), y[:10])


def accuracy():
    return (outputs(test).argmax(1) == labels[test]).double().mean().item()


before, optimizer = accuracy(), torch.optim.Adam([support], 0.05)
for _ in range(100):
    optimizer.zero_grad()
    (outputs(train) - y[train]).square().mean().backward()
    optimizer.step()
print(f"Test accuracy from ten real images: {before:.1%}. From ten learned ones: {accuracy():.1%}.")
assert accuracy() > before + 0.1
