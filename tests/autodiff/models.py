"""A hypothesis strategy for whole models: lookups, then chains of work on their rows."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax.experimental import sparse
from jax.sharding import PartitionSpec as P

import jaxops
from tests.generated import define, floats, one_of

NUM_ROWS = 7
ROW_SHAPES = [(3,), (), (1,), (3, 3), (17,)]
# Equal sizes let an operand that is read along the wrong axis go without a shape error.
BATCH_SHAPES = [(3, 3), (2, 3), (4, 1), (5,), (3, 3, 3)]


@dataclasses.dataclass(frozen=True)
class Model:
    """`model(p, d)` takes the params and the data. Params whose names start with t are tables."""

    source: str
    inputs: dict
    """For each name, its kind and its shape."""

    def __repr__(self):
        return f"\n{self.source}\n{self.inputs}"

    @property
    def function(self):
        return define(
            self.source,
            "model",
            jaxops=jaxops,
            sparse=sparse,
            embed=_embed,
            on_each_device=_on_each_device,
        )

    @property
    def tables(self):
        return [name for name in self.inputs if name.startswith("t")]

    @property
    def is_16_bit(self):
        return "float16" in repr(self)

    def values(self, rng, special_share):
        params, data = {}, {}
        for name, (kind, shape) in self.inputs.items():
            if kind == "ids":
                strays = rng.choice([-1, -NUM_ROWS - 1, NUM_ROWS, jaxops.PAD], shape)
                is_stray = rng.random(shape) < special_share
                data[name] = np.where(is_stray, strays, rng.integers(5, size=shape)).astype("i4")
            elif kind == "int32":
                data[name] = rng.integers(-1, 4, shape, np.int32)
            elif kind == "bool":
                data[name] = np.asarray(rng.random(shape) < 0.6)
            else:
                owner = data if name.startswith("d") else params
                owner[name] = floats(rng, shape, special_share, kind)
        return params, data


def _embed(table, ids):
    return nn.Embed(*table.shape).apply({"params": {"embedding": table}}, ids)


def _on_each_device(body, params, is_split):
    """The result of `body` on each of two devices, which may each have half of a table's rows."""
    specs = {name: P("x") if is_split and name.startswith("t") else P() for name in params}
    mapped = jax.shard_map(
        lambda params: body(params)[None],
        mesh=jax.sharding.Mesh(jax.devices()[:2], "x"),
        in_specs=(specs,),
        out_specs=P("x"),
        check_vma=not is_split,
    )
    return mapped(params)


class _Writer:
    """Writes lines that change `x`, which has a row of shape `row` for each entry of `batch`."""

    def __init__(self, draw):
        self.draw, self.inputs, self.lines = draw, {}, []
        self.batch, self.row = self.pick(*BATCH_SHAPES), self.pick(*ROW_SHAPES)

    def pick(self, *options):
        return one_of(self.draw, *options)

    def new(self, letter, kind, shape):
        name = f"{letter}{len(self.inputs)}"
        self.inputs[name] = kind, tuple(shape)
        return f"{'d' if letter == 'd' else 'p'}['{name}']"

    def set(self, expression):
        self.lines.append(f"x = {expression}")

    @property
    def shape(self):
        return (*self.batch, *self.row)

    def table(self):
        table = self.new("t", self.pick(*["float32"] * 6, "bfloat16"), (NUM_ROWS, *self.row))
        forms = [*["{}"] * 8, "{}.astype('float32')", "{}[1:]", "(2 * {})", "({0}[1:] - {0}[:-1])"]
        if len(self.row) == 2:
            forms += [
                f"lax.broadcast_in_dim({{}}, {(NUM_ROWS, *self.row, 1)}, (0, 2, 1))[..., 0]"
            ] * 2
        return self.pick(*forms).format(table)

    def gather(self, table, shape, has_columns):
        forms = [
            "{}[{}]",
            "jnp.take({}, {}, axis=0)",
            *[f"jnp.take({{}}, {{}}, axis=0, mode='{x}')" for x in ("fill", "clip", "wrap")],
            *[f"{{}}.at[{{}}].get(mode='fill', fill_value={x})" for x in (0, -0.0, 2, "np.inf")],
            *["embed({}, {})"] * has_columns,
        ]
        return self.pick(*forms).format(table, self.new("d", "ids", shape))

    def look_up(self, table):
        self.set(self.gather(table, self.batch, len(self.row) == 1))

    def bag(self, table):
        form, combiner = self.pick("rows", "segments", "offsets"), self.pick("sum", "mean", "max")
        shape = self.batch if form == "rows" else (5,)
        weights = None if combiner == "max" or self.pick(True, False) else self.numbers(shape)
        args = f"{table}, {self.new('d', 'ids', shape)}, {weights}, combiner='{combiner}'"
        if form == "segments":
            args += f", segment_ids={self.new('d', 'int32', shape)}, num_bags=3"
        elif form == "offsets":
            args += f", offsets=2 * {self.new('d', 'int32', (4,))}"
        self.batch = shape[:-1] if form == "rows" else (3,)
        self.set(f"jaxops.embedding_bag({args})")

    def sparse_product(self, table):
        rows, columns = (f"jnp.abs({self.new('d', kind, (5,))})" for kind in ("int32", "ids"))
        values, shape = f"{self.numbers((5,))}.astype('float32')", f"shape=(3, len({table}))"
        # JAX's own kernel for BCSR does not check its columns, and would read out of bounds.
        matrix = self.pick(
            f"sparse.BCOO(({values}, jnp.stack([{rows}, {columns}], 1)), {shape})",
            f"sparse.BCSR(({values}, {columns} % 5, jnp.array([0, 2, 2, 5])), {shape})",
        )
        self.batch = (3,)
        self.set(f"{matrix} @ {table}.astype('float32')")

    def permutation(self):
        """One that keeps the batch's shape, as JAX cannot differentiate other such broadcasts."""
        axes = range(len(self.batch))
        return tuple(self.draw(st.permutations(axes)) if len(set(self.batch)) == 1 else axes)

    def numbers(self, shape):
        """A param, data, or another lookup."""
        kind = self.pick("param", "param", "float32", "int32", "lookup")
        if kind == "lookup":
            return self.gather(self.new("t", "float32", (NUM_ROWS,)), shape, False)
        return self.new("w", "float32", shape) if kind == "param" else self.new("d", kind, shape)

    def spread(self, make):
        """An operand for `x`, from an array that `make` gives for a shape."""
        form = self.pick(*["per id"] * 4, "broadcast", "permuted", "some axes", "scalar", "all")
        if form in ("scalar", "all"):
            return make(self.shape if form == "all" else ())
        if form == "permuted":
            return f"lax.broadcast_in_dim({make(self.batch)}, {self.shape}, {self.permutation()})"
        own = tuple(self.pick(n, 1) if form == "some axes" else n for n in self.batch)
        source = f"{make(own)}[{', '.join(['...', *['None'] * len(self.row)])}]"
        return f"jnp.broadcast_to({source}, {self.shape})" if form == "broadcast" else source

    def bools(self, shape):
        return self.new("d", "bool", shape)

    def weigh(self):
        self.set(
            self.pick("x * {}", "x * {}", "{} * x", "x / {}").format(self.spread(self.numbers))
        )

    def scale(self):
        self.set(f"x {self.pick('*', '/')} {self.pick(2, -0.5, 3, 0.0, -0.0, 'np.inf')}")

    def mask_by_product(self):
        cast = self.pick("", ".astype('float32')")
        self.set(f"x * {self.spread(lambda shape: self.bools(shape) + cast)}")

    def mask_by_select(self):
        other = self.pick("0", "0", "-0.0", "1.5", "-np.inf", None) or self.spread(self.numbers)
        cases = self.pick(f"x, {other}", f"{other}, x")
        self.set(f"jnp.where({self.spread(self.bools)}, {cases})")

    def cast(self):
        self.set(f"x.astype('{self.pick('float32', 'float32', 'bfloat16', 'float16')}')")

    def reshape(self):
        size = math.prod(self.batch)
        self.batch = self.pick((size,), (size, 1), (1, size), self.batch[::-1])
        self.set(f"x.reshape({self.shape})")

    def transpose(self):
        order = (*self.permutation(), *range(len(self.batch), len(self.shape)))
        self.set(f"x.transpose({order})")

    def square(self):
        self.set(self.pick("x * x", "x + x", "jnp.maximum(x, 0)"))

    def take_axes(self):
        """Some axes of the batch, which it no longer has."""
        axes = self.draw(st.sets(st.integers(0, len(self.batch) - 1), min_size=1))
        self.batch = tuple(n for i, n in enumerate(self.batch) if i not in axes)
        return tuple(sorted(axes))

    def reduce(self):
        masked = f"sum({{}}, where={self.spread(self.bools)})" if self.pick(0, 0, 0, 1) else None
        form = masked or self.pick("sum({})", "sum({})", "mean({})", "max({})")
        self.set("x." + form.format(self.take_axes()))

    def contract(self):
        sizes, letters = self.batch, "abc"[: len(self.batch)]
        summed = self.take_axes()
        own = [i for i in range(len(sizes)) if i in summed or self.pick(True, False)]
        own = self.draw(st.permutations(own))
        kept = "".join(x for i, x in enumerate(letters) if i not in summed)
        terms = [(letters + "...", "x")]
        terms.append(("".join(letters[i] for i in own), self.numbers([sizes[i] for i in own])))
        (a, left), (b, right) = self.draw(st.permutations(terms))
        self.set(f"jnp.einsum('{a},{b}->{kept}...', {left}, {right})")

    def segments(self):
        bags, mode = self.new("d", "int32", self.batch), self.pick("drop", "clip")
        if len(self.batch) == 1 and self.pick(True, True, False):
            self.set(f"jax.ops.segment_sum(x, {bags}, 3, mode='{mode}')")
        else:
            start = self.pick("jnp.zeros({})", "jnp.full({}, -0.0)", None)
            shape = (3, *self.row)
            start = start.format(shape) if start else self.new("w", "float32", shape)
            self.set(f"{start}.astype(x.dtype).at[{bags}].add(x, mode='{mode}')")
        self.batch = (3,)


_LINKS = [
    *[_Writer.weigh] * 4,
    *[_Writer.mask_by_product, _Writer.mask_by_select] * 2,
    *[_Writer.scale, _Writer.cast, _Writer.reshape, _Writer.transpose, _Writer.square],
]
_ENDS = [_Writer.reduce, _Writer.reduce, _Writer.contract, _Writer.segments]
_CALLS = [
    *["body(p)"] * 6,
    "jax.jit(body)(p)",
    "jax.checkpoint(body)(p)",
    "lax.map(lambda _: body(p), jnp.arange(2))",
    "lax.cond(d['flag'], body, lambda p: -body(p), p)",
    "on_each_device(body, p, is_split=False)",
    "on_each_device(body, p, is_split=True)",
]


@st.composite
def models(draw):
    writer = _Writer(draw)
    starts = [
        *[_Writer.look_up] * 6,
        _Writer.bag,
        *[_Writer.sparse_product] * (len(writer.row) < 2),
    ]
    writer.pick(*starts)(writer, writer.table())
    for _ in range(writer.pick(1, 1, 1, 2)):
        for link in draw(st.lists(st.sampled_from(_LINKS), max_size=3)):
            link(writer)
        if writer.batch:
            writer.pick(*_ENDS)(writer)
    calls = list(_CALLS)
    weights = [name for name in writer.inputs if name.startswith("w")]
    # For a second derivative JAX makes a sparse matrix dense, and so spreads NaN to every row.
    if weights and "sparse" not in writer.lines[0]:
        slope = f"lambda w: body(p | {{'{weights[0]}': w}}).astype('float32').sum()"
        calls.append(f"jax.grad({slope})(p['{weights[0]}'])")
    body = "".join(f"        {line}\n" for line in [*writer.lines, "return x"])
    call, inputs = writer.pick(*calls), writer.inputs | {"flag": ("bool", ())}
    for name, (kind, shape) in writer.inputs.items():
        if name.startswith("t") and "is_split=True" in call:
            inputs[name] = kind, (min(jax.device_count(), 2) * NUM_ROWS, *shape[1:])
    return Model(f"def model(p, d):\n    def body(p):\n{body}    return {call}", inputs)


def loss_of(model):
    """The loss gives each value of the model's result a slope of its own."""
    function = model.function

    def loss(params, data, slopes):
        result = function(params, data)
        return jnp.sum(result.astype("float32").ravel() * jnp.resize(slopes, result.size)), result

    return loss
