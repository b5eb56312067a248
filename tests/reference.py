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


class Accumulator:
    """An accumulator for one dense array and one table, with a plain dict for the rows."""

    def __init__(self, num_rows, capacity, reduction, max_staleness, skip_nonfinite):
        self.num_rows, self.capacity, self.reduction = num_rows, capacity, reduction
        self.max_staleness, self.skip_nonfinite = max_staleness, skip_nonfinite
        self.step = 0
        self.refused = dict.fromkeys(["stale", "bad_index", "non_finite", "overflow"], 0)
        self.clear()

    def clear(self):
        self.count, self.weight, self.dense, self.rows, self.row_weights = 0, 0, 0, {}, {}

    def verdict(self, local_step, dense, ids, values, weight):
        rows = row_sums(ids, values)
        is_finite = np.isfinite(dense).all() and all(np.isfinite(v).all() for v in rows.values())
        if local_step < self.step - self.max_staleness:
            return "stale"
        if not all(0 <= row < self.num_rows for row in rows):
            return "bad_index"
        if self.skip_nonfinite and weight and not is_finite:
            return "non_finite"
        return "overflow" if weight and len(self.rows | rows) > self.capacity else "accepted"

    def apply(self, local_step, dense, ids, values, weight):
        verdict = self.verdict(local_step, dense, ids, values, weight)
        if verdict != "accepted":
            self.refused[verdict] += 1
            return
        self.count += 1
        self.weight += weight
        self.dense += weight * f64(dense) if weight else np.zeros_like(dense, float)
        for row, value in row_sums(ids, values).items() if weight else ():
            self.rows[row] = self.rows.get(row, 0) + weight * value
            self.row_weights[row] = self.row_weights.get(row, 0) + weight

    def take(self):
        def divisor(own):
            return {"sum": 1, "mean": own, "batch_mean": self.weight}[self.reduction] or 1

        rows = {row: total / divisor(self.row_weights[row]) for row, total in self.rows.items()}
        dense = self.dense / divisor(self.weight)
        self.clear()
        self.step += 1
        return dense, rows


def embedding_bag(table, ids, weights, bags, num_bags, combiner):
    """For a vector of ids, each with its bag."""
    weights = np.ones(len(ids)) if weights is None else f64(weights)
    is_row = (ids >= 0) & (ids < len(table))
    result = np.zeros((num_bags, *table.shape[1:]))
    for bag in range(num_bags):
        own = is_row & (bags == bag)
        rows, w = f64(table[ids[own]]), weights[own]
        divisor = {"mean": w.sum(), "sqrtn": np.sqrt(w @ w)}.get(combiner, 1)
        if own.any() and divisor != 0:
            result[bag] = rows.max(0) if combiner == "max" else (rows.T * w).T.sum(0) / divisor
    return result


def rowwise_adagrad(w, s, grad, rows, lr, eps, weight_decay=0, max_norm=None):
    """The new table and sums, for a matrix and its dense gradient."""
    w, s, g = f64(w).copy(), f64(s).copy(), f64(grad)[rows]
    s[rows] += np.mean(g * g, 1)
    w[rows] = (1 - lr * weight_decay) * w[rows] - lr * g / (np.sqrt(s[rows, None]) + eps)
    if max_norm is not None:
        w[rows] *= np.minimum(1, max_norm / np.linalg.norm(w[rows], axis=1, keepdims=True))
    return w, s
