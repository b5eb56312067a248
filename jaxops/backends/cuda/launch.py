"""Running CUDA source from inside a jitted function.

A *task* is a piece of source, the number of groups that are to run it, and the arguments that it
knows as `task.name`:

    doubled = Output(jax.ShapeDtypeStruct(x.shape, x.dtype))
    kernel = Kernel("double", "groups.cuh", "task.y[group] = 2 * task.x[group];", {"kLanes": 1})
    launch([Task(kernel, len(x), {"x": x, "y": doubled})])  # Sets doubled.value.

Tasks that differ only in the values of their arguments share a launch, in which each gets a range
of the blocks. That is how a model's many tables come to cost as few launches as one does.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp

from jaxops._tree import chunks
from jaxops._types import PyTree
from jaxops.backends.cuda.custom_call import ENTRY, Grid, call_kernel
from jaxops.backends.cuda.offloaded import Offloaded
from jaxops.backends.cuda.tuning import TUNING, WARP
from jaxops.rows.indexing import PAD

MAX_POINTERS = 512
"""A kernel's parameters may take 4 KiB."""

TYPES = {
    "float32": "float",
    "bfloat16": "Bfloat16",
    "float16": "Float16",
    "int32": "int",
    "uint32": "unsigned",
    "uint8": "unsigned char",
    "bool": "bool",
}
"""The dtypes that a kernel's arrays may have, and their names in the source."""


@dataclasses.dataclass(eq=False)
class Output:
    """An array that tasks write. `launch` replaces the value with the result."""

    value: jax.Array
    """The array to overwrite in place, or the type of a new one."""

    @staticmethod
    def new(shape: Sequence[int], dtype: jax.typing.DTypeLike) -> "Output":
        return Output(jax.ShapeDtypeStruct(shape, dtype))  # type: ignore[arg-type]


class Offset(NamedTuple):
    """A pointer into an array. Unlike a bare array, it is never copied to lie beside others."""

    array: jax.Array | Output
    start: int


class _Fetched(NamedTuple):
    """The struct of `device/fetched.cuh`."""

    host: Offset
    rows: Offset
    ids: Offset
    length: int
    set: Offset
    set_size: int


Argument: TypeAlias = int | jax.Array | Output | Offset | _Fetched | None
"""An int is unsigned in the source, and None is `Absent`. An array may be an `Offloaded`."""


class Kernel(NamedTuple):
    name: str
    header: str
    """The file in `device/` that it includes."""
    body: str
    """Statements that may use `task`, and the int `group`."""
    constants: Mapping[str, int]
    """Those that the header needs, which always include `kLanes`."""

    @property
    def block(self) -> int:
        """The threads in a block. A group of several warps has a block to itself."""
        return lanes if (lanes := self.constants["kLanes"]) > WARP else TUNING.block


class Task(NamedTuple):
    kernel: Kernel
    num_groups: int
    args: Mapping[str, Argument]


def launch(tasks: Sequence[Task]) -> None:
    """Runs the tasks, in no set order."""
    alike, parts = collections.defaultdict[str, list[Task]](list), dict[Output, PyTree]()
    for task in tasks:
        task = task._replace(args={name: _opened(x, parts) for name, x in task.args.items()})
        alike[_definitions(task)].append(task)
    for definitions, same in alike.items():
        count = sum(1 + isinstance(x, Output) for x in _arrays(same[0]))
        for some in chunks(same, MAX_POINTERS // count):
            _launch_as_one(definitions, _with_small_arrays_joined(some))
    for output, own in parts.items():
        output.value = jax.tree.map(lambda x: x.value if isinstance(x, Output) else x, own)


def _opened(arg: Argument, parts: dict[Output, PyTree]) -> Argument:
    """For an `Offloaded`, pointers to its arrays. If it is written, `parts` gets their outputs."""
    array = pointer.array if (pointer := _as_pointer(arg)) else None
    table: PyTree = array.value if isinstance(array, Output) else array
    if not isinstance(table, Offloaded):
        return arg
    if isinstance(array, Output):
        fetched: PyTree = table.fetched
        fetched = fetched and fetched._replace(rows=Output(fetched.rows))
        table = parts.setdefault(array, table.replace(host=Output(table.host), fetched=fetched))
    if not table.fetched:
        return Offset(table.host, 0)
    host, rows, ids, found = (Offset(x, 0) for x in (table.host, *table.fetched))
    return _Fetched(host, rows, ids, len(table.fetched.ids), found, len(table.fetched.set) - 1)


def _arrays(task: Task) -> list[jax.Array | Output]:
    fields = (y for x in task.args.values() for y in (x if isinstance(x, _Fetched) else [x]))
    return [x.array for x in map(_as_pointer, fields) if x]


def _with_small_arrays_joined(tasks: Sequence[Task]) -> list[Task]:
    """XLA takes a launch to compute each operand of a kernel, even one that is only a slice."""
    all_args = [dict(task.args) for task in tasks]
    for name in all_args[0]:
        small = [(own, x) for own in all_args if _is_small(x := own[name])]
        if len(small) > 2:
            joint = jnp.concatenate([x.ravel() for _, x in small])
            starts = itertools.accumulate((x.size for _, x in small), initial=0)
            for (own, _), start in zip(small, starts, strict=False):
                own[name] = Offset(joint, start)
    return [task._replace(args=own) for task, own in zip(tasks, all_args, strict=True)]


def _is_small(arg: Argument) -> TypeGuard[jax.Array]:
    return isinstance(arg, jax.Array) and arg.size <= TUNING.small_array


def _as_pointer(arg: Argument) -> Offset | None:
    if arg is None or isinstance(arg, int | _Fetched):
        return None
    return arg if isinstance(arg, Offset) else Offset(arg, 0)


def _pointer_type(array: jax.Array | Output) -> str:
    if isinstance(array, Output):
        return f"{TYPES[array.value.dtype.name]}*"
    return f"const {TYPES[array.dtype.name]}*"


def _definitions(task: Task) -> str:
    """The source, but for its entry point, which alone knows the arguments' values."""

    def type_of(arg: Argument) -> str:
        if isinstance(arg, _Fetched):
            return f"Fetched<{type_of(arg.host).removesuffix('*')}>"
        pointer = _as_pointer(arg)
        return _pointer_type(pointer.array) if pointer else "Absent" if arg is None else "unsigned"

    _, header, body, constants = task.kernel
    numbers = {"kBlock": task.kernel.block, "kPad": PAD, **constants}
    has_fetched = any(isinstance(x, _Fetched) for x in task.args.values())
    lines = [
        *(f"[[maybe_unused]] constexpr int {name} = {int(x)};" for name, x in numbers.items()),
        f'#include "{header}"',
        *['#include "fetched.cuh"'] * has_fetched,
        "struct Task {",
        *(f"  {type_of(arg)} {name};" for name, arg in task.args.items()),
        "};",
        "DEVICE void Run(const Task& task, int group) {",
        body,
        "}",
    ]
    return "\n".join(lines)


def _launch_as_one(definitions: str, tasks: Sequence[Task]) -> None:
    arrays = {id(x): x for task in tasks for x in _arrays(task)}
    names = {key: f"array{i}" for i, key in enumerate(arrays)}
    inputs = {names[key]: x for key, x in arrays.items() if not isinstance(x, Output)}
    outputs = {names[key]: x for key, x in arrays.items() if isinstance(x, Output)}
    threads = (task.num_groups * task.kernel.constants["kLanes"] for task in tasks)
    block = tasks[0].kernel.block
    starts = list(itertools.accumulate((math.ceil(x / block) for x in threads), initial=0))

    def source(order: Sequence[str | None]) -> str:
        types = {name: _pointer_type(x) for name, x in (inputs | outputs).items()}
        parameters = [f"{types[x]} __restrict__ {x}" if x else "void*" for x in order]
        return f"{definitions}\n{_entry_point(parameters, tasks, starts, names)}"

    values = {name: x.value for name, x in outputs.items()}
    grid = Grid(starts[-1], block)
    results = call_kernel(f"jaxops_{tasks[0].kernel.name}", source, inputs, values, grid)
    for name, output in outputs.items():
        output.value = results[name]


def _entry_point(
    parameters: Sequence[str],
    tasks: Sequence[Task],
    starts: Sequence[int],
    names: Mapping[int, str],
) -> str:
    """`starts` has each task's first block, and `names` each array's parameter, by its identity."""

    def value(arg: Argument) -> str:
        if isinstance(arg, _Fetched):
            return f"{{{', '.join(map(value, list[Any](arg)))}}}"
        if pointer := _as_pointer(arg):
            return f"{names[id(pointer.array)]} + {pointer.start}"
        return "{}" if arg is None else f"{arg}u"

    def choice(task: Task, start: int) -> str:
        args = ", ".join(map(value, task.args.values()))
        return f"{{ task = {{{args}}}; first_block = {start}; num_groups = {task.num_groups}; }}"

    tests = [f"if (blockIdx.x < {start}) " for start in starts[1:-1]] + [""]
    choices = "\n  else ".join(map(str.__add__, tests, map(choice, tasks, starts)))
    # Without the second bound, ptxas would spill a few values in order to fit one more block.
    return f"""\
extern "C" __global__ void __launch_bounds__(kBlock, 1) {ENTRY}({", ".join(parameters)}) {{
  Task task;
  unsigned first_block, num_groups;
  {choices}
  if (Group(first_block) < num_groups) Run(task, Group(first_block));
}}
"""
