import time

import numpy as np

import widelimit as wl


class CountingKernel:
    """A user's own kernel, which counts the entries that it is asked for."""

    fingerprint = "counting"

    def __init__(self, precision=1e-14, seconds_per_call=0.0):
        self.precision, self.seconds_per_call, self.entries = precision, seconds_per_call, 0

    def __call__(self, x1, x2):
        self.entries += len(x1) * len(x2)
        time.sleep(self.seconds_per_call)
        return np.exp(-np.square(x1.reshape(len(x1), 1, -1) - x2.reshape(1, len(x2), -1)).sum(axis=2) / 8)

    def diag(self, x):
        return wl.Rbf(2).diag(x)
