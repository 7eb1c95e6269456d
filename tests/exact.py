"""Kernels of vectors and sequences to 250 digits, from the published formulas and with none of the product's code."""

import itertools
import math

import mpmath
import numpy as np

import widelimit as wl

mp = mpmath.mp.clone()
mp.dps = 250


def two_slopes(slope, a, b, c):
    """Cho and Saul (2009), for the sum of max(z, 0) and −slope · max(−z, 0)."""
    size = mp.sqrt(a * b)
    angle = mp.acos(max(-1, min(1, c / size))) if size else mp.pi / 2
    root = mp.sqrt(max(a * b - c * c, 0))
    same, opposed = root + (mp.pi - angle) * c, root - angle * c
    value = ((1 + slope**2) * same - 2 * slope * opposed) / (2 * mp.pi)
    return value, ((1 + slope**2) * (mp.pi - angle) + 2 * slope * angle) / (2 * mp.pi)


def erfs(terms, a, b, c):
    """Williams (1997), for each two terms of Σ weight · erf(rate · z)."""
    value = derivative = 0
    for (w1, r1), (w2, r2) in itertools.product([tuple(map(mp.mpf, term)) for term in terms], repeat=2):
        root = mp.sqrt((1 + 2 * r1**2 * a) * (1 + 2 * r2**2 * b) - (2 * r1 * r2 * c) ** 2)
        value += w1 * w2 * 2 / mp.pi * mp.atan(2 * r1 * r2 * c / root)
        derivative += w1 * w2 * 4 / mp.pi * r1 * r2 / root
    return value, derivative


def gelu(a, b, c):
    """Tsuchida et al. (2021). E σ'σ' is its derivative in the covariance, by Price's theorem."""
    square = (1 + a) * (1 + b) - c * c
    root, top, bottom = mp.sqrt(square), c * c + a * b * square, 2 * mp.pi * (1 + a) * (1 + b)
    share = mp.mpf(1) / 4 + mp.atan(c / root) / (2 * mp.pi)
    slope = share + c / (2 * mp.pi * root) + (2 * c * (1 - a * b) / root + top * c / root**3) / bottom
    return c * share + top / (bottom * root), slope


def moment(m, n, a, b, c):
    """E uᵐ vⁿ, by counting the pairings of Isserlis (1918) that join k of each."""

    def alone(count, var):
        return math.prod(range(1, count, 2)) * var ** (count // 2)

    joins = range(m % 2, min(m, n) + 1, 2) if (m + n) % 2 == 0 else ()
    return sum(math.comb(m, k) * math.perm(n, k) * c**k * alone(m - k, a) * alone(n - k, b) for k in joins)


def polynomial(weights, a, b, c):
    terms = [(n, mp.mpf(weight)) for n, weight in enumerate(weights) if weight]
    slopes = [(n - 1, n * weight) for n, weight in terms if n]
    return tuple(sum(p * q * moment(m, n, a, b, c) for m, p in one for n, q in one) for one in (terms, slopes))


def rectified(degree, a, b, c):
    """Cho and Saul (2009), up to degree 3."""
    size = mp.sqrt(a * b)
    cos = max(-1, min(1, c / size)) if size else 0
    if abs(cos) > 1 - mp.mpf(10) ** -240:  # or a chain of jumps would magnify even this rounding
        cos = mp.sign(cos)
    sin, rest = mp.sqrt(1 - cos**2), mp.acos(-cos)
    j = [rest, sin + rest * cos, 3 * sin * cos + rest * (1 + 2 * cos**2)]
    j.append(15 * sin - 11 * sin**3 + rest * (9 * cos + 6 * cos**3))
    value, lower = (size ** max(n, 0) * j[n] / (2 * mp.pi) for n in (degree, degree - 1))
    return value, degree**2 * lower


def bell_waves(rate, p, q, a, b, c):
    """E exp(rate (u² + v²) + pu + qv), and the means and the covariance of u and v under that weight."""
    det = (1 - 2 * rate * a) * (1 - 2 * rate * b) - (2 * rate * c) ** 2
    a, b, c = (a - 2 * rate * (a * b - c * c)) / det, (b - 2 * rate * (a * b - c * c)) / det, c / det
    return mp.exp((p * p * a + q * q * b) / 2 + p * q * c) / mp.sqrt(det), p * a + q * c, p * c + q * b, c


def exponentials(rate, terms, a, b, c):
    """For σ(z) = Σ weight · exp(rate z² + pz)."""
    value = derivative = 0
    for (w1, p), (w2, q) in itertools.product(terms, repeat=2):
        mass, mean1, mean2, cov = bell_waves(mp.mpf(rate), p, q, a, b, c)
        value += w1 * w2 * mass
        derivative += w1 * w2 * mass * ((2 * rate * mean1 + p) * (2 * rate * mean2 + q) + 4 * mp.mpf(rate) ** 2 * cov)
    return mp.re(value), mp.re(derivative)


def logistic(layer, a, b, c):
    """Like that of Tanh, these kernels are defined by its table: the logistic function is Σ weight · Φ(z / s)."""
    if layer == wl.Sigmoid():
        value, derivative = erfs(wl.Tanh()._terms, a / 4, b / 4, c / 4)
        return (1 + value) / 4, derivative / 16
    terms, total = [(mp.mpf(weight), mp.sqrt(2) / rate) for weight, rate in wl.Tanh()._terms], np.zeros(2, object)
    for (w1, s1), (w2, s2) in itertools.product(terms, repeat=2):
        if layer == wl.Silu():
            total += np.multiply(gelu(a / s1**2, b / s2**2, c / s1 / s2), [w1 * w2 * s1 * s2, w1 * w2])
        else:
            total += np.multiply(two_slopes(0, a + s1**2, b + s2**2, c), w1 * w2)
    return tuple(total)


def expectations(layer, a, b, c):
    """E σ(u) σ(v) and E σ'(u) σ'(v), for the variances a and b and the covariance c."""
    match layer:
        case wl.Identity():
            return c, 1
        case wl.Relu() | wl.Abs() | wl.LeakyRelu():
            return two_slopes(mp.mpf(getattr(layer, "slope", -1 if layer == wl.Abs() else 0)), a, b, c)
        case wl.Erf() | wl.Tanh():  # the kernel of Tanh is defined by its table
            return erfs(layer._terms, a, b, c)
        case wl.Gelu():
            return gelu(a, b, c)
        case wl.Sin() | wl.Cos():
            difference, total = mp.exp(-(a + b - 2 * c) / 2) / 2, mp.exp(-(a + b + 2 * c) / 2) / 2
            sines = -difference * mp.expm1(-2 * c) if abs(c) < 1 else difference - total
            return (sines, difference + total)[:: 1 if layer == wl.Sin() else -1]
        case wl.Rff(gamma=gamma):
            return (value := mp.exp(-gamma * (a + b - 2 * c) / 2)), gamma * value
        case wl.ABRelu():
            return tuple(layer.b**2 * term for term in two_slopes(mp.mpf(layer.a) / layer.b, a, b, c))
        case wl.Sign():
            return 4 * rectified(0, a, b, c)[0] - 1, 0
        case wl.RectifiedMonomial(degree=degree):
            return rectified(degree, a, b, c)
        case wl.Polynomial(coefficients=weights):
            return polynomial(weights, a, b, c)
        case wl.Monomial(degree=degree):
            return polynomial([0] * degree + [1], a, b, c)
        case wl.Hermite(degree=degree):
            weights = np.polynomial.hermite_e.herme2poly([0] * degree + [1])
            return tuple(term / math.factorial(degree) for term in polynomial(weights, a, b, c))
        case wl.Exp():
            return exponentials(0, [(mp.mpf(layer.a), mp.mpf(layer.b))], a, b, c)
        case wl.Gaussian():
            return exponentials(layer.b, [(mp.mpf(layer.a), 0)], a, b, c)
        case wl.Gabor():
            return exponentials(-1, [(-mp.j / 2, mp.j), (mp.j / 2, -mp.j)], a, b, c)
        case wl.Sigmoid() | wl.Silu() | wl.Softplus():
            return logistic(layer, a, b, c)
    inverse = 1 / mp.sqrt(a * b) if a * b else 0
    if layer == wl.LayerNorm():
        return c * inverse, inverse
    closeness = mp.exp(layer.gamma * (c * inverse - 1))
    return mp.sqrt(a * b) * closeness, layer.gamma * closeness


def through(layer, cov, ntk):
    """Both have the axes (sample, position, sample, position)."""
    count, length = cov.shape[:2]
    match layer:
        case wl.Serial() | wl.Residual():
            state = cov, ntk
            for part in layer.layers:
                state = through(part, *state)
            return state if isinstance(layer, wl.Serial) else (cov + state[0], ntk + state[1])
        case wl.Dense() | wl.Conv():
            size = getattr(layer, "size", 1)  # odd, and padded with zeros
            padded = (np.pad(t, [(0, 0), (size // 2,) * 2] * 2) for t in (cov, ntk))
            cov, ntk = (sum(t[:, o : o + length, :, o : o + length] for o in range(size)) for t in padded)
            weight = mp.mpf(layer.w_std) ** 2 / size
            return (cov := cov * weight + mp.mpf(layer.b_std) ** 2), ntk * weight + cov
        case wl.GlobalAvgPool():
            return tuple(t.sum(axis=(1, 3), keepdims=True) / length**2 for t in (cov, ntk))
        case wl.Flatten():
            return tuple(t.trace(axis1=1, axis2=3)[:, None, :, None] / length for t in (cov, ntk))
    value, slope = np.empty((2, *cov.shape), object)
    for p, q in itertools.combinations_with_replacement(np.ndindex(count, length), 2):
        value[p + q], slope[p + q] = value[q + p], slope[q + p] = expectations(
            layer, cov[p + p], cov[q + q], cov[p + q]
        )
    return value, ntk * slope


def exact_kernels(net, x):
    """Both kinds by name, rounded to float64, for `x` of shape (n, d) or (n, length, channels)."""
    x = np.frompyfunc(mp.mpf, 1, 1)(np.asarray(x, float).reshape(len(x), -1, np.shape(x)[-1]))
    cov = np.tensordot(x, x, (2, 2)) / x.shape[2]
    return {
        kind: t[:, 0, :, 0].astype(float) for kind, t in zip(("nngp", "ntk"), through(net, cov, 0 * cov), strict=True)
    }


def worst_error(found, exact):
    """As a share of the larger of the two samples' own entries, or of the least that float64 holds in full."""
    return (np.abs(found - exact) / np.maximum.outer(exact.diagonal(), exact.diagonal()).clip(1e-290)).max()
