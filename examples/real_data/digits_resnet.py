"""Handwritten digits, with the NTK of a Wide ResNet.

The 1,797 images of 8 × 8 pixels are by Alpaydin and Kaynak (1998), and come with scikit-learn.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import widelimit as wl

digits = load_digits()
images, labels = digits.images[..., None] / 8 - 1, digits.target
pixels = images.reshape(len(images), -1)
train, test = slice(None, 900), slice(900, None)  # not shuffled, since neighbouring images share a writer

resnet = wl.KernelClassifier(wl.Kernel(wl.wide_resnet(16)))
baseline = GridSearchCV(SVC(), {"C": [1, 10, 100], "gamma": [0.01, 0.03, 0.1]})

for name, model, x in (("Wide ResNet", resnet, images), ("Gaussian SVM on the pixels", baseline, pixels)):
    right = model.fit(x[train], labels[train]).predict(x[test]) == labels[test]
    print(f"{name}: {right.mean():.1%} ± {right.std() / np.sqrt(len(right)):.1%} of {len(right)} images")
