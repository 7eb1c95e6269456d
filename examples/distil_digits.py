"""Data set distillation: learn ten images, one per digit, on which kernel regression classifies the rest."""

from sklearn.datasets import load_digits

import widelimit as wl

pixels, labels = load_digits(return_X_y=True)
x, train, test, kernel = pixels / 8 - 0.6, slice(0, 1200), slice(1200, None), wl.Kernel(wl.mlp(2))


def accuracy(steps):
    x_small, y_small = wl.distill(kernel, x[train], labels[train], 10, steps=steps)
    model = wl.KernelRegressor(kernel, ridge=1e-6, fit_intercept=False).fit(x_small, y_small)
    return (model.predict(x[test]).argmax(axis=1) == labels[test]).mean()


before, after = accuracy(0), accuracy(100)
print(f"Test accuracy from ten real images: {before:.1%}. From ten learned ones: {after:.1%}.")
assert after > before + 0.1
