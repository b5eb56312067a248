"""Moving rings on by one idle step.

Tables that share an optimizer have rings of one form, which differ only in length and position. So
their entries are laid end to end, take the step as one array, and are cut apart again. The program
then holds the step's arithmetic once, and not once for each table.
"""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.lowering.cut import cut
from jaxops.rows.indexing import gather, per_row
from jaxops.transforms.exact import quotient
from jaxops.transforms.exact.algebra import Factor
from jaxops.transforms.exact.proof import IdleStep
from jaxops.transforms.exact.ring import new_entry
from jaxops.transforms.exact_state import CONSTANT, QUOTIENT, Form, Ring


def advance(
    rings: Sequence[Ring], forms: Sequence[Form], steps: Sequence[IdleStep]
) -> tuple[list[Ring], jax.Array]:
    """The rings after their probes have taken the steps, and the largest error of their fits.

    The stamps are left as they are.
    """
    groups: dict[Hashable, list[int]] = {}
    for i, (ring, form, step) in enumerate(zip(rings, forms, steps, strict=True)):
        terms = tuple(x if x is None else tuple(x) for x in step.factors)
        shape = ring.probes.shape[:2], ring.probes.shape[3:], ring.probes.dtype
        groups.setdefault((form.terms, terms, step.quotient, shape), []).append(i)
    new, errors = dict[int, Ring](), [jnp.float32(0)]
    for group in groups.values():
        joined = _Joined([rings[i] for i in group])
        probes, scales = joined.stepped([steps[i] for i in group])
        new.update(zip(group, joined.apart(probes, scales), strict=True))
        driven = (k for k, terms in enumerate(forms[group[0]].terms) if QUOTIENT in terms)
        errors += (quotient.fit_error(probes[k, len(probes) + 1 :], joined.largest) for k in driven)
    largest = functools.reduce(jnp.maximum, (x.astype(jnp.float32) for x in errors))
    return [new[i] for i in range(len(rings))], largest


class _Joined:
    """Rings of one form, with their entries end to end."""

    def __init__(self, rings: Sequence[Ring]):
        lengths = np.array([x.length for x in rings], np.int32)
        self._rings, self._starts = rings, np.cumsum(lengths, dtype=np.int32) - lengths
        self._owners = np.arange(len(rings), dtype=np.int32).repeat(lengths)
        self._positions = (jnp.stack([x.position for x in rings]) + 1) % lengths

    def stepped(self, steps: Sequence[IdleStep]) -> tuple[jax.Array, jax.Array]:
        """The probes and the scales."""
        probes = jnp.concatenate([x.probes for x in self._rings], 2)
        scales = jnp.concatenate([x.scales for x in self._rings], 1)
        count = len(probes)

        def unit(probe: int) -> jax.Array:
            return per_row(jnp.eye(1, probes.shape[1], probe, probes.dtype)[0], probes[0])

        terms = dict(enumerate(probes)) | {0: probes[0] + unit(0), CONSTANT: unit(count)}
        if first := steps[0].adam:
            mu, nu = first[:2]
            rates = [
                self._by_ring(x) for x in zip(*(x.adam[2:] for x in steps if x.adam), strict=True)
            ]
            # An entry takes its scales from the first step in which the quotient moves anything.
            chosen = quotient.choose_scales(
                quotient.AdamTerm(mu, nu, *rates), functools.reduce(jnp.add, rates)
            )
            chosen = jnp.stack(list(map(self._by_entry, jax.lax.stop_gradient(chosen))))
            is_unused = jnp.all(probes[:, count + 1] == 0, 0, keepdims=True)
            scales = jnp.where(is_unused & jnp.isfinite(chosen), chosen, scales)
            adam = quotient.AdamTerm(mu, nu, *map(self._by_entry, rates))
            own = quotient.probe(adam, scales, probes[mu, mu], probes[nu, nu])
            terms[QUOTIENT] = jnp.pad(own, [(count + 1, 0)] + [(0, 0)] * (own.ndim - 1))

        def stepped(k: int) -> jax.Array:
            factors = [x.factors[k] or {} for x in steps]
            is_kept = k == 0 or steps[0].factors[k] is None
            total = probes[k] if is_kept else jnp.zeros_like(probes[k])
            for term in factors[0]:
                factor = self._by_entry(self._by_ring([x[term] for x in factors]))[None]
                # A step that is skipped has a factor of 0, and its quotient may be anything.
                total += factor * (
                    jnp.where(factor == 0, 0, terms[term]) if term == QUOTIENT else terms[term]
                )
            return total

        entries = jnp.arange(len(self._owners), dtype=jnp.int32)
        is_reused = entries == self._by_entry(self._starts + self._positions)
        new = jnp.stack([stepped(k) for k in range(count)])
        return jnp.where(
            per_row(is_reused[None, None], new), new_entry(new.shape, new.dtype), new
        ), scales

    def apart(self, probes: jax.Array, scales: jax.Array) -> list[Ring]:
        rings = self._rings
        return list(
            map(
                Ring,
                [x.stamps for x in rings],
                cut(self._positions, [()] * len(rings)),
                cut(probes, [x.probes.shape for x in rings], 2),
                cut(scales, [x.scales.shape for x in rings], 1),
            )
        )

    def largest(self, by_entry: jax.Array) -> jax.Array:
        """For each ring, the largest value of any of its entries."""
        if len(self._rings) == 1:
            return by_entry.max()
        values = by_entry.max(range(1, by_entry.ndim))
        return jax.ops.segment_max(values, self._owners, len(self._rings), indices_are_sorted=True)

    def _by_ring(self, factors: Sequence[Factor]) -> jax.Array:
        """`[ring, *row]`, where the first axis has size 1 if the factors are known to be equal."""
        row, dtype = self._rings[0].probes.shape[3:], self._rings[0].probes.dtype
        is_one_number = all(isinstance(x, float) and x == factors[0] for x in factors)
        arrays = [jnp.asarray(x, dtype) for x in (factors[:1] if is_one_number else factors)]
        if any(x.shape for x in arrays):
            return jnp.stack([jnp.broadcast_to(x, row) for x in arrays])
        return jnp.broadcast_to(
            per_row(jnp.stack(arrays), self._rings[0].scales[0]), (len(arrays), *row)
        )

    def _by_entry(self, by_ring: jax.Array) -> jax.Array:
        return by_ring if len(by_ring) == 1 else gather(by_ring, jnp.asarray(self._owners))
