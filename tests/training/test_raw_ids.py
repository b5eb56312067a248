"""A trainer with `RawIds` gives the dense run on the rows that a vocabulary gives by hand."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import PAD, RawIds, Trainer, as_keys
from tests.helpers import (
    BFLOAT16_IN_PLACE,
    MB,
    assert_close,
    assert_identical,
    count_compiles,
    import_nnx,
    make_mesh,
    normal,
    spec,
    sweep,
    temporary_bytes,
)
from tests.scaling.test_checkpoints import through_orbax
from tests.training.dense import ADAMW, Dense
from tests.transforms.exact.runs import assert_near

pytestmark = pytest.mark.usefixtures("standard_promotion")

# For each vocabulary: its features, its tables with the value of their new rows, and its settings.
LAYOUT = [
    (["user"], {"users": 0.5}, {"num_shared": 2}),
    (["item", "history"], {"items": -0.25, "bias": 0.125}, {"min_count": 2, "num_shared": 3}),
    (["tag"], {"tags": 1.0}, {"num_shared": 1}),
]
SHAPES = {"users": (20, 4), "items": (140, 4), "bias": (140,), "tags": (6, 4), "w": (4,)}
TABLES = ["users", "items", "bias"]  # The smallest is left dense.
RAW_IDS = [
    RawIds(
        features,
        list(values),
        pad="",
        initializer={k: jax.nn.initializers.constant(x) for k, x in values.items()},
        **settings,
    )
    for features, values, settings in LAYOUT
]


def loss(params, batch):
    context = params["users"][batch["user"]] + params["tags"][batch["tag"]] * params["w"]
    context += jaxops.embedding_bag(params["items"], batch["history"])
    scores = (context * params["items"][batch["item"]]).sum(1) + params["bias"][batch["item"]]
    return jnp.mean((scores - batch["label"]) ** 2)


def start():
    return {name: 0.1 * normal(i, *shape) for i, (name, shape) in enumerate(SHAPES.items())}


def batch_at(step):
    rng = np.random.default_rng(step)
    items = np.char.add("item-", rng.integers(20 * step, 20 * step + 90, (8, 11)).astype(str))
    history = np.where(rng.random((8, 10)) < 0.3, "", items[:, 1:])
    ids = {"user": rng.integers(40, size=8) << 33, "tag": rng.integers(7, size=8)}
    ids |= {"item": items[:, 0], "history": history}
    return jax.tree.map(as_keys, ids) | {"label": rng.standard_normal(8, np.float32)}


class ByHand(Dense):
    def __init__(self, tx, decay=0.0):
        super().__init__(tx, start(), loss, decay)
        self.vocabularies = tuple(
            jaxops.vocabulary(SHAPES[next(iter(values))][0], **settings)
            for _, values, settings in LAYOUT
        )
        for _, values, settings in LAYOUT:
            for table, value in values.items():
                self.reset(table, np.arange(-settings["num_shared"], 0), value)

    def step(self, batch):
        batch, vocabularies = dict(batch), []
        for vocab, (features, values, _) in zip(self.vocabularies, LAYOUT, strict=True):
            keys = {x: batch[x] for x in features}
            where = {name: (x != as_keys("")).any(-1) for name, x in keys.items()}
            rows, vocab, fresh = jaxops.vocabulary_admit(vocab, keys, where)
            batch |= {x: np.where(where[x], rows[x], PAD) for x in features}
            vocabularies.append(vocab)
            for table, value in values.items():
                self.reset(table, np.setdiff1d(fresh, PAD), value)
        self.vocabularies = tuple(vocabularies)
        return super().step(batch)

    def reset(self, table, rows, value):
        def with_rows(path, old, new):
            if table not in jax.tree_util.keystr(path):
                return old
            old = np.array(old)
            old[rows] = np.asarray(new)[rows]
            return old

        new = self.params | {table: np.full(SHAPES[table], value, np.float32)}
        self.params, self.average, self.state = jax.tree.map_with_path(
            with_rows, (self.params, self.average, self.state), (new, new, self.tx.init(new))
        )


def train(trainer, run, steps, place=lambda x: x):
    for i in steps:
        run, _ = trainer.step(run, place(batch_at(i)))
    return run


TRAINER = Trainer(loss, ADAMW, TABLES, average=0.9, raw_ids=RAW_IDS)
ADAGRAD = optax.adagrad(0.1)
WINDOW = jaxops.accumulate_gradients(jaxops.exact(ADAMW, TABLES), 3, tables=TABLES, capacity=512)
OTHERS = {
    "lazy": (jaxops.lazy(ADAGRAD), ADAGRAD),
    "window": (WINDOW, optax.MultiSteps(ADAMW, 3).gradient_transformation()),
}


@pytest.mark.sweep
def test_three_vocabularies_and_four_tables_give_the_dense_run(tmp_path):
    dense, run = ByHand(ADAMW, 0.9), TRAINER.init(start())
    for i in range(24):
        run, value = TRAINER.step(run, batch_at(i))
        assert_close(value, dense.step(batch_at(i)), rtol=1e-4)
        if i == 8:
            run = through_orbax(run, TRAINER.init(start()), tmp_path)
        if i == 16:
            run = TRAINER.replace(run, *TRAINER.unwrap(run), vocabularies=run.vocabularies)
    assert all(x.num_evicted > 0 for x in run.vocabularies)
    unsealed = tuple(x._replace(keys=x.keys.at[-1].set(0)) for x in run.vocabularies)
    assert_identical(unsealed, dense.vocabularies)
    dense.assert_is(TRAINER, run)
    assert_near(TRAINER.params(run, averaged=True), dense.average)


@pytest.mark.parametrize("name", sweep(OTHERS, always=[]))
def test_so_does_an_optimizer_of_ours(name):
    trainer = Trainer(loss, OTHERS[name][0], TABLES, raw_ids=RAW_IDS)
    dense = ByHand(OTHERS[name][1]).train(map(batch_at, range(24)))
    assert_near(trainer.params(train(trainer, trainer.init(start()), range(24))), dense.params)


@pytest.mark.sweep
def test_evaluate_finds_any_of_the_features_and_admits_none():
    def item_tower(params, *, item):
        return item, params["items"][item]

    run = train(TRAINER, TRAINER.init(start()), range(5))
    before, params = jax.device_get(jax.tree.map(jnp.copy, run.vocabularies)), TRAINER.params(run)
    keys = as_keys([*(f"item-{i}" for i in range(0, 300, 9)), ""])
    run, (rows, vectors) = TRAINER.evaluate(run, item_tower, item=keys)
    assert rows.tolist() == [*jaxops.vocabulary_find(before[1], keys[:-1]).tolist(), PAD]
    assert 0 < jaxops.vocabulary_contains(before[1], keys).sum() < 30
    assert_close(vectors, params["items"].at[rows].get(mode="fill", fill_value=0))
    assert_identical(run.vocabularies, before)
    with pytest.raises(ValueError, match=r"matches no argument; found args\[0\]"):
        TRAINER.evaluate(run, lambda params, item: params["items"][item], keys)


@pytest.mark.sweep
def test_a_run_resumes_bit_for_bit_by_flax_pickle_and_deltas():
    first = train(TRAINER, TRAINER.init(start()), range(3))
    run = train(TRAINER, jax.tree.map(jnp.copy, first), range(3, 6))
    restored = [
        flax.serialization.from_bytes(TRAINER.init(start()), flax.serialization.to_bytes(run)),
        pickle.loads(pickle.dumps(run)),
        jaxops.apply_changes(first, jaxops.changes_since(run, jaxops.fingerprints(first))[0]),
    ]
    expected = train(TRAINER, run, range(6, 9))
    with count_compiles() as compiles:
        assert_identical([train(TRAINER, x, range(6, 9)) for x in restored], [expected] * 3)
    assert compiles == []


def two_tables(params, user):
    rows = (x.at[user].get(out_sharding=jax.typeof(user).sharding) for x in params.values())
    return jnp.sin(sum(rows)).astype(jnp.float32).sum()


def plain_two_tables(params, user):
    return jnp.sin(params["a"][user] + params["b"][user]).astype(jnp.float32).sum()


def small(optimizer=ADAMW, loss=plain_two_tables, keep_sharded=False, **settings):
    raw_ids = RawIds("user", ["a", "b"], **settings)
    return Trainer(loss, optimizer, True, raw_ids=raw_ids, keep_sharded=keep_sharded)


def zeros(rows=200, dtype="float32"):
    return {name: jnp.zeros((rows, 8), dtype) for name in "ab"}


def test_each_new_row_starts_on_its_own_draw_whatever_its_batch():
    trainer, keys = small(jaxops.lazy(optax.sgd(0.0))), as_keys(np.arange(3000))
    starts = []
    for batches in ([keys], [keys[np.arange(3000) % 7], keys[::-1]]):
        run = trainer.init(zeros(4000))
        for batch in batches:
            run, _ = trainer.step(run, user=batch)
        rows, params = jaxops.vocabulary_find(run.vocabularies[0], keys), trainer.params(run)
        starts.append(np.concatenate([np.asarray(x)[rows] for x in params.values()]))
        assert [np.any(x, 1).sum() for x in params.values()] == [3000 + 64] * 2
    assert_identical(*starts)
    assert len(np.unique(starts[0], axis=0)) == 6000
    assert_close([starts[0].mean(), starts[0].std()], [0, 0.01], atol=2e-4)


def test_the_seed_decides_every_new_and_shared_row_and_the_first_params_decide_none():
    def rows(seed, params):
        trainer, keys = small(jaxops.lazy(optax.sgd(0.0)), seed=seed), as_keys(np.arange(500))
        run, _ = trainer.step(trainer.init(params), user=keys[:50])
        return np.asarray(
            trainer.params(run)["a"][jaxops.vocabulary_find(run.vocabularies[0], keys)]
        )

    first, other = rows(1, zeros()), rows(2, zeros())
    assert_identical(rows(1, jax.tree.map(jnp.ones_like, zeros())), first)
    assert (first != other).all()
    assert len(np.unique(first, axis=0)) == 50 + 64
    assert_close(first[50:].std(), 0.01, atol=1e-3)


@pytest.mark.parametrize(("rows", "num_shared"), [(2, 1), (3, 1), (36, 4), (64, 8), (65, 64)])
def test_a_table_of_any_size_has_rows_for_keys(rows, num_shared):
    (vocab,) = small(jaxops.lazy(optax.sgd(0.1))).init(zeros(rows)).vocabularies
    _, vocab, _ = jaxops.vocabulary_admit(vocab, as_keys(np.arange(70)))
    assert (vocab.num_shared, vocab.num_admitted) == (num_shared, rows - num_shared)


@pytest.mark.sweep
def test_inside_scan_vmap_and_export():
    trainer, keys = small(num_shared=190), as_keys(np.arange(24).reshape(3, 8) % 17)

    def step(run, keys):
        return trainer.step(run, user=keys)

    run = trainer.init(zeros())
    any_length = spec(*jax.export.symbolic_shape("n, 2"), dtype=jnp.uint32)
    firsts = [jax.jit(step)(run, x) for x in keys]
    stacked = jax.tree.map(lambda *x: np.stack(x), *firsts)
    assert_close(jax.vmap(step, (None, 0))(run, keys), stacked)
    assert_close(jax.export.export(jax.jit(step))(run, any_length).call(run, keys[0]), firsts[0])
    scanned, _ = jax.lax.scan(step, run, keys)
    for x in keys:
        run, _ = step(run, x)
    assert_close(scanned, run)
    assert step(run, keys[0, :0])[0].count == 4


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_it_gives_the_run_of_one_device(kind):
    def params_after(trainer, place):
        run = trainer.init(place(zeros()))
        for keys in as_keys(np.arange(480).reshape(6, 80) * 7 % 300):
            run, _ = trainer.step(run, user=place(keys))
        return trainer.params(run), run.vocabularies

    expected, is_explicit = params_after(small(), lambda x: x), kind == AxisType.Explicit
    trainer = small(loss=two_tables, keep_sharded=True) if is_explicit else small()
    with jax.set_mesh(make_mesh((4,), ("x",), (kind,))):
        params, vocabularies = params_after(trainer, lambda x: jax.device_put(x, P("x")))
    assert params["a"].sharding.spec[0] == "x"
    assert_identical(vocabularies, expected[1])
    assert_near(params, expected[0])


@pytest.mark.sweep
def test_an_nnx_model_with_a_16_bit_table():
    nnx = import_nnx()
    embed = nnx.Embed(100, 4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    graph, params = nnx.split(embed)
    raw_ids = RawIds("word", "embedding", initializer=jax.nn.initializers.lecun_normal())
    trainer = Trainer(
        lambda params, word: jnp.mean((nnx.merge(graph, params)(word).astype(float) - 1) ** 2),
        optax.adam(0.1),
        "embedding",
        raw_ids=raw_ids,
    )
    run = trainer.init(params)
    for _ in range(100):
        run, value = trainer.step(run, word=as_keys(["a", "b"]))
    assert value < 1e-3


@pytest.mark.memory
@pytest.mark.parametrize("dtype", ["float32", BFLOAT16_IN_PLACE])
def test_a_step_copies_no_table_slot_or_vocabulary(dtype):
    trainer = small(min_count=2)
    run = jax.eval_shape(trainer.init, dict.fromkeys("ab", spec(2**22, 8, dtype=dtype)))
    step = lambda run, keys: trainer.step(run, user=keys)  # noqa: E731
    assert temporary_bytes(step, run, spec(256, 2, dtype=jnp.uint32), donate=0) < 3 * MB


def begin(*raw_ids, params=None, **options):
    return Trainer(loss, ADAMW, TABLES, raw_ids=raw_ids, **options).init(params or start())


def step(**changes):
    batch = {k: x for k, x in (batch_at(0) | changes).items() if x is not None}
    return TRAINER.step(TRAINER.init(start()), batch)


def in_pmap():
    trainer = small()
    run = trainer.init(zeros())
    jax.pmap(lambda keys: trainer.step(run, user=keys))(as_keys([[1], [2]][: jax.device_count()]))


def wrong_initializer():
    trainer = small(initializer=lambda key, shape, dtype: jnp.zeros(8))
    trainer.step(trainer.init(zeros()), user=as_keys([1]))


def in_two():
    raw_ids = [RawIds("user", x) for x in "ab"]
    trainer = Trainer(plain_two_tables, ADAMW, True, raw_ids=raw_ids)
    trainer.step(trainer.init(zeros()), user=as_keys([1]))


ERRORS = {
    "feature 'tag', which matches no argument": lambda: step(tag=None),
    r"args\[0\]\['tag'\] must be uint32.* int64": lambda: step(tag=np.arange(8)),
    r"args\[0\]\['tag'\] must be uint32.* <U1": lambda: step(tag=np.array(["a"])),
    "is a str; pass jaxops.as_keys": lambda: step(tag=["a"]),
    "'item', which matches no key": lambda: begin(RawIds("item", "item")),
    "give them one length": lambda: begin(RawIds("item", ["items", "users"])),
    "lower num_shared": lambda: begin(RawIds("user", "users", num_shared=20)),
    "a table of both": lambda: begin(RawIds("item", "items"), RawIds("history", "items")),
    "a scalar or a stack": lambda: begin(RawIds("item", "items"), row_axes={"items": 2}),
    r"one entry for params\['bias'\]": lambda: begin(
        RawIds("item", ["items", "bias"], initializer={"items": jnp.zeros})
    ),
    "must be a list of jaxops.RawIds": lambda: begin("user"),
    "features must be": lambda: RawIds([], "users"),
    "pad must be one raw id": lambda: RawIds("user", "users", pad=as_keys(0)),
    "initializer must be callable": lambda: RawIds("user", "users", initializer=0.0),
    "would belong to none": lambda: TRAINER.init(start(), ADAMW.init(start())),
    "has 0 vocabularies": lambda: TRAINER.params(begin(average=0.9)),
    "initializer's result": wrong_initializer,
    "seed must be": lambda: RawIds("user", "users", seed=-1),
    "a feature of two RawIds": in_two,
    "pmap or shard_map": in_pmap,
}


@pytest.mark.parametrize("message", ERRORS)
def test_a_mistake_gets_a_clear_error(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()
