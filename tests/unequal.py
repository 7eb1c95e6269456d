"""Samples of unequal size, and a user's kernel for them whose features are known."""

import numpy as np
from scipy.sparse import csr_array, issparse

import widelimit as wl


def tokens(count, seed=0, vocabulary=5):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, vocabulary, rng.integers(2, 6)) for _ in range(count)]


def sequences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((rng.integers(2, 5), 2)) for _ in range(count)]


def images(count, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 256, (4 + at % 2, 4 + at % 3 // 2, 1), dtype=np.uint8) for at in range(count)]


def graphs(count, seed=0):
    """With pairs and with weights in turn."""
    rng = np.random.default_rng(seed)

    def edges(size, weighted):
        weights = rng.random((size, size)) * (rng.random((size, size)) < 0.5)
        return csr_array(weights) if weighted else np.argwhere(np.triu(weights, 1))

    return [wl.Graph(nodes, edges(len(nodes), at % 2)) for at, nodes in enumerate(sequences(count, seed))]


KINDS = {"tokens": tokens, "sequences": sequences, "images": images, "graphs": graphs}


def adjacency(graph):
    if issparse(graph.edges):
        return graph.edges.toarray()
    matrix = np.zeros((len(graph.nodes),) * 2)
    for i, j in graph.edges:
        matrix[i, j] = matrix[j, i] = 1
    return matrix


def summaries(samples):
    """They see the values, their order, the size and the edges."""

    def summary(sample):
        values = adjacency(sample) @ sample.nodes + sample.nodes if isinstance(sample, wl.Graph) else sample
        flat = np.sin(np.ravel(values).astype(float))
        return flat.mean(), flat[0], flat @ np.arange(len(flat)) / len(flat), np.log(len(values))

    return np.array([summary(sample) for sample in samples])


class OfSummaries:
    """`Rbf(1)` of the summaries."""

    fingerprint = "summaries"

    def __call__(self, x1, x2):
        return np.exp(-np.square(summaries(x1)[:, None] - summaries(x2)).sum(axis=2) / 2)

    def diag(self, x):
        return np.ones(len(x))
