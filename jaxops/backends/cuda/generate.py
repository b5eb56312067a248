"""Writing a vector program as CUDA C++.

Each value becomes one statement. It is a `Tile` if it varies along a row, and otherwise a number
that every lane of the group holds. SGD, with a learning rate as its operand, is:

    const auto x1 = Load(task.array1, id, tile);
    const auto x0 = SumOfRun(task, position, tile);
    const auto x2 = __int_as_float(task.scalars[0]);
    const auto x3 = Map<Mul>(x0, x2);
    const auto x4 = Map<Sub>(x1, x3);
    Store(task.array1, id, tile, x4);

A row that is wider than a tile takes a loop over its tiles for each `ROW_SUM`, and one more for the
stores. No tile outlives its loop, so each loop computes again the tiles that it needs.
"""

import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp

from jaxops.engine.run_rows import Rowwise
from jaxops.engine.vector_program import Extent, Op

_OVER_TILES = "for (int tile = 0; tile < kWidth; tile += kTile) {"


def packed_inputs(work: Rowwise, extent: Extent) -> list[int]:
    """The numbers of the operands that go in `task.scalars`, or for `LIST`, in `task.lists`."""
    program = work.program
    return [i for i, x in enumerate(program.operands, 1 + program.num_tables) if x is extent]


def generate(work: Rowwise, is_one_tile: bool) -> str:
    """The body of a kernel. Any input that is not packed is `task.array<number>`."""
    program, writer = work.program, _Writer(work, is_one_tile)
    full = [(1 + table, i) for table, i in program.stores if writer.is_tile[1 + table]]
    per_row = [(1 + table, i) for table, i in program.stores if not writer.is_tile[1 + table]]
    tile_stores = [(f"Store(task.array{k}, id, tile, x{i});", i) for k, i in full]
    number_stores = [(f"StoreNumber(task.array{k}, id, x{i});", i) for k, i in per_row]
    elsewhere = ""
    if program.update:
        i = program.update[0]
        tile_stores.append((f"Store(task.update, position, tile, x{i});", i))
        elsewhere = f"{_OVER_TILES} Store(task.update, position, tile, 0.f); }}"
    if program.total is not None:
        i = program.total
        number_stores.append((f"StoreNumber(task.update, position, x{i});", i))
        elsewhere = "StoreNumber(task.update, position, 0.f);"
    writer.write(tile_stores, number_stores)
    statements = "\n  ".join(writer.lines)
    return f"""\
const int end = min((group + 1) * kChunk, static_cast<int>(task.length));
for (int position = group * kChunk; position < end; ++position) {{
  const int id = StartsRun(task, position) ? Through(task.rows, IdAt(task, position)) : kPad;
  if (id == kPad) {{ {elsewhere} continue; }}
  {statements}
}}"""


_Use = tuple[str, int]
"""A statement, and the value that it needs."""


class _Writer:
    def __init__(self, work: Rowwise, is_one_tile: bool):
        program, width = work.program, math.prod(work.batch.values.shape[1:])
        self._program, self._is_one_tile = program, is_one_tile
        self._scalars, self._lists = (packed_inputs(work, x) for x in (Extent.SCALAR, Extent.LIST))
        self._instructions = dict(enumerate(program.instructions, program.num_inputs))
        self._is_int = [
            x.dtype == jnp.int32 for x in (work.batch.values, *work.tables, *work.operands)
        ]
        self._defined = set(self._lists)
        self.lines = ["[[maybe_unused]] constexpr int tile = 0;"] if is_one_tile else []

        has_columns = [True, *(math.prod(x.shape[work.row_axes :]) == width for x in work.tables)]
        has_columns += [Extent.PER_COLUMN in x for x in program.operands]
        self.is_tile = [x and not y for x, y in zip(has_columns, self._is_int, strict=True)]
        for op, sources in program.instructions:
            self.is_tile.append(op is not Op.ROW_SUM and any(self.is_tile[i] for i in sources))

    def write(self, tile_stores: Sequence[_Use], number_stores: Sequence[_Use]) -> None:
        needed = self._missing(i for _, i in (*tile_stores, *number_stores))
        # Loads of the tables that start before the gradient is summed have finished when that is.
        tables = (i for i in needed if 0 < i <= self._program.num_tables)
        self._define(i for i in tables if self._is_one_tile or not self.is_tile[i])
        for i, (op, sources) in self._instructions.items():
            if op is Op.ROW_SUM and i in needed:
                self.lines.append(f"float sum{i} = 0;")
                self._for_each_tile([(f"AddColumns(sum{i}, x{sources[0]}, tile);", sources[0])])
                self.lines.append(f"const float x{i} = SumOverLanes(sum{i});")
                self._defined.add(i)
        if tile_stores:
            self._for_each_tile(tile_stores)
        if number_stores:
            self._define(i for _, i in number_stores)
            # One lane overwrites these numbers, so the others must have read them.
            self.lines += ["SyncGroup();", *(line for line, _ in number_stores)]

    def _for_each_tile(self, uses: Sequence[_Use]) -> None:
        missing = self._missing(i for _, i in uses)
        if self._is_one_tile:
            self._define(missing)
            self.lines += [line for line, _ in uses]
            return
        self._define(i for i in missing if not self.is_tile[i])
        outside = set(self._defined)
        self.lines.append(_OVER_TILES)
        self._define(missing)
        self.lines += [*(line for line, _ in uses), "}"]
        self._defined = outside

    def _missing(self, wanted: Iterable[int]) -> list[int]:
        """The values that these need, and that are not defined yet, in an order to define them."""
        found, pending = set[int](), list(wanted)
        while pending:
            if (i := pending.pop()) not in found and i not in self._defined:
                found.add(i)
                pending += self._instructions[i].sources if i in self._instructions else ()
        return sorted(found)

    def _define(self, wanted: Iterable[int]) -> None:
        for i in self._missing(wanted):
            expression = self._result(i) if i in self._instructions else self._input(i)
            self.lines.append(f"const auto x{i} = {expression};")
            self._defined.add(i)

    def _input(self, i: int) -> str:
        if i == 0:
            return "SumOfRun(task, position, tile)"
        if i in self._scalars:
            bits = f"task.scalars[{self._scalars.index(i)}]"
            return bits if self._is_int[i] else f"__int_as_float({bits})"
        row = "position" if Extent.PER_ROW in self._program.inputs[i] else "0"
        row = "id" if i <= self._program.num_tables else row
        array = f"task.array{i}"
        return f"Load({array}, {row}, tile)" if self.is_tile[i] else f"Widened({array}[{row}])"

    def _result(self, i: int) -> str:
        op, sources = self._instructions[i]
        names = [f"x{source}" for source in sources]
        if op is Op.COPY:
            return names[0]
        if op is Op.LOOK_UP:
            return f"LookUp(task, {names[0]}, {self._lists.index(sources[1])}, {len(self._lists)})"
        if op is Op.ROUND_AT_RANDOM:
            others = ", ".join(names[1:])
            return f"RoundAtRandom({names[0]}, task.array{sources[1]}, {others}, id, tile)"
        function = op.name.title().replace("_", "")
        return f"{f'Map<{function}>' if self.is_tile[i] else function}({', '.join(names)})"
