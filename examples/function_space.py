"""Three small problems, seen in function space."""

import numpy as np
import torch

import widelimit as wl
from widelimit import datasets, function_space

x, y = datasets.noisy_sine()
errors = []
for kernel in (wl.Linear(), wl.Rbf(0.4)):
    model = wl.KernelRegressor(kernel, ridge=0.05).fit(x, y)
    errors.append(function_space.seminorm(model.predict(x) - np.sin(2 * x[:, 0])))
    print(f"{kernel} is {errors[-1]:.2f} from sin 2x.")
assert errors[1] < errors[0]

# The loss is convex in the function, and not in the parameters.
hessian = function_space.hessian(lambda theta, x: theta[1] * torch.tanh(theta[0] * x), *datasets.tanh_neuron(), [0, 0])
lowest, highest = np.linalg.eigvalsh(hessian)
print(f"One tanh neuron has a saddle at the origin, with curvatures {lowest:.2f} and {highest:.2f}.")
assert lowest < 0 < highest

x, y = datasets.modular_addition(7)
held_out = np.random.default_rng(0).permutation(49) < 10
model = wl.KernelClassifier(ridge=1e-6).fit(x[~held_out], y[~held_out])
seen, unseen = (model.score(x[rows], y[rows]) for rows in (~held_out, held_out))
print(f"Addition modulo 7 with the NTK: {seen:.0%} of the seen pairs, and {unseen:.0%} of the others.")
