"""How far is a trained network from its infinite-width limit?"""

import numpy as np
import torch

import widelimit as wl

RATE, STEPS = 0.004, 300
x, y = wl.datasets.noisy_sine(20)
gaps = []
for width in (16, 4096):
    net = wl.mlp(1, activation=wl.Erf(), width=width, b_std=1.0)
    module = wl.to_torch(net, 1)
    exact = wl.Kernel(net)(x)
    kernel_error = np.linalg.norm(wl.empirical_ntk(module, x) - exact) / np.linalg.norm(exact)
    predicted = wl.Dynamics.of_module(module, x, y, rate=RATE).predict(x, STEPS).mean

    optimizer = torch.optim.SGD(module.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        ((module(x)[:, 0] - torch.tensor(y)).square().sum() / 2).backward()
        optimizer.step()
    gaps.append(wl.function_space.seminorm(module(x)[:, 0].detach().numpy() - predicted))
    print(f"Width {width}: the kernel is {kernel_error:.1%} from its limit, and training ends {gaps[-1]:.4f} off.")
assert gaps[1] < gaps[0] / 5
