"""The formulas in float64 NumPy. Nothing here comes from jaxops."""

import numpy as np

PAD = 2**31 - 1


def f64(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def rms_prop(state, lr, rho, momentum, epsilon, grad):
    """`state` is a dict of var, ms, mom and, if centered, mg."""
    new = {name: f64(x) for name, x in state.items()}
    grad = f64(grad)
    variance = new["ms"] = rho * new["ms"] + (1 - rho) * np.abs(grad) ** 2
    if "mg" in new:
        new["mg"] = rho * new["mg"] + (1 - rho) * grad
        variance = np.maximum(variance.real - np.abs(new["mg"]) ** 2, 0)
    new["mom"] = momentum * new["mom"] + lr * grad / np.sqrt(variance + epsilon)
    new["var"] = new["var"] - new["mom"]
    return new


def row_sums(ids, values):
    sums = {}
    for row, value in zip(np.asarray(ids).tolist(), f64(values), strict=True):
        if row != PAD:
            sums[row] = sums.get(row, 0) + value
    return sums


def sparse_rms_prop(state, lr, rho, momentum, epsilon, grad, ids):
    new = {name: f64(x) for name, x in state.items()}
    for row, total in row_sums(ids, grad).items():
        old = {name: x[row] for name, x in new.items()}
        for name, value in rms_prop(old, lr, rho, momentum, epsilon, total).items():
            new[name][row] = value
    return new
