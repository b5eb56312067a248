"""Compiles whole donated steps for an H100, on a machine that need not have one. Nothing is run.

It needs the `h100` extra. XLA's output shows memory, launches and loops, but no times.
With `JAXOPS_KERNELS=0`, the steps are in plain JAX.
"""

import argparse
import contextlib
import dataclasses
import functools
import math
import re
import time
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import large_cases
import models
import numpy as np
from cases import ADAMW, Case, all_cases
from harness import header, row
from jax.experimental import topologies
from jax.extend.mlir import ir
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops.backends.cuda import offload, readiness

ROWS, NUM_DEVICES, MIB = 10_000_000, 8, 2**20

# What XLA would otherwise ask the device, for an H100 SXM with 80 GB.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * MIB,
    "device_memory_size": 84_978_434_048,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{major: 9}",
}
_TARGET = (
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "dnn_version_info {major: 9 minor: 10} "
    f"gpu_device_info {{{' '.join(f'{key}: {value}' for key, value in _DEVICE.items())}}}"
)


class Compiled(NamedTuple):
    text: str
    temporaries: int
    """In bytes, for each device."""
    seconds: float
    """Of tracing, lowering and compiling."""

    def count(self, *opcodes: str) -> int:
        return len(re.findall(rf" (?:{'|'.join(opcodes)})(?:-start)?\(", self.text))

    @property
    def launches(self) -> int:
        """One in a loop or a branch counts once, and so does a sort, which takes a few kernels."""
        return self.count("fusion", "custom-call", "copy", "sort")

    @property
    def loops(self) -> int:
        return self.count("while")

    @property
    def unordered_sums(self) -> int:
        """The scatters of floats whose indices may repeat, which leaves their order to chance."""
        scatters = re.findall(r"= b?f\d+\[.* scatter\(.*", self.text)
        return sum("unique_indices=true" not in line for line in scatters)

    @property
    def on_host(self) -> set[str]:
        """The kinds of instruction that give or take an array in the host's memory."""
        instructions = re.findall(r"(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)", self.text)
        names = {name for name, shape, _, _ in instructions if "S(5)" in shape}
        return {
            opcode
            for name, _, opcode, operands in instructions
            if names & {name, *re.findall(r"%[\w.-]+", operands)}
        }

    @property
    def largest_copy(self) -> int:
        """In values."""
        shapes = re.findall(r"= \(?\w+\[([\d,]+)\].* copy(?:-start)?\(", self.text)
        return max((math.prod(map(int, x.split(","))) for x in shapes), default=0)


def _trained(spec: P | None, loss_fn: Any, ids: tuple[int, ...], **options: Any) -> Case:
    """AdamW under a `Trainer`, on 16,000,000 x 128 values that are split in this way."""
    trainer, shape = jaxops.Trainer(loss_fn, ADAMW, "table", **options), (16_000_000, 128)

    def init() -> Any:
        return trainer.init({"table": jnp.ones(shape, out_sharding=spec), "layer": jnp.ones(128)})

    def step(run: Any, ids: jax.Array) -> Any:
        return trainer.step(run, ids)[0]

    return Case(init, step, ids, shape[0], is_on_mesh=spec is not None)


def mesh_cases() -> dict[str, Case]:
    bags = functools.partial(_trained, loss_fn=models.split_bags, ids=(65_536, 20))
    return {
        "Bags with no mesh": bags(None),
        "Bags on a mesh of one device": dataclasses.replace(bags(P("x")), num_devices=1),
        "Bags on 8 replicas": bags(P()),
        "Bags, split by rows": bags(P("x")),
        "Bags, split by columns": bags(P(None, "x")),
        "131,072 ids, `keep_sharded`": _trained(
            P("x"), models.split_lookups, (131_072,), keep_sharded=True
        ),
    }


def every_case() -> dict[str, Case]:
    large = {name: x.case for name, x in large_cases.all_cases().items()}
    return all_cases(ROWS, NUM_DEVICES) | large


def compile_case(case: Case, **options: object) -> Compiled:
    options["xla_gpu_autotune_level"] = 0  # Autotuning would run kernels.
    count = (case.num_devices or NUM_DEVICES) if case.is_on_mesh else 1
    topology = topologies.get_topology_desc(
        "", "cuda", target_config=_TARGET, topology=f"1x1x{count}"
    )
    mesh = Mesh(np.array(topology.devices), ("x",), (AxisType.Explicit,))

    def placed(x: jax.ShapeDtypeStruct, spec: P) -> Any:
        if x.shape == case.offloaded and jnp.issubdtype(x.dtype, jnp.floating):
            return jax.core.ShapedArray(x.shape, x.dtype, memory_space=jax.memory.Space.Host)
        on_one = jax.sharding.make_single_device_sharding(topology.devices[0])
        return x.update(sharding=NamedSharding(mesh, spec) if case.is_on_mesh else on_one)

    on_mesh = jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
    with (
        on_mesh if case.is_on_mesh else contextlib.nullcontext(),
        mock.patch.object(offload, "EMULATED", True),
    ):
        types = jax.eval_shape(case.init)
        state = jax.tree.map(lambda x: placed(x, getattr(x.sharding, "spec", P())), types)
        ids = placed(jax.ShapeDtypeStruct(case.ids, np.int32), P("x"))
        start = time.perf_counter()
        # A function of its own is lowered afresh, so with the CUDA kernels only if they are on now.
        traced = jax.jit(lambda *args: case.step(*args), donate_argnums=0).trace(state, ids)
        lowered = traced.lower(lowering_platforms=("cuda",))
        if case.offloaded:
            _mark_host_arrays(lowered.compiler_ir(), case.offloaded)
        compiled = lowered.compile(options)
    seconds = time.perf_counter() - start
    return Compiled(compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes, seconds)


def _mark_host_arrays(module: ir.Module, shape: tuple[int, ...]) -> None:
    """JAX says which arguments and results are on the host only if it has a real device."""
    main = ir.SymbolTable(module.operation)["main"]
    with module.context:
        mark = {"mhlo.memory_kind": ir.StringAttr.get("pinned_host")}
        for key, types in {"arg_attrs": main.type.inputs, "res_attrs": main.type.results}.items():
            attributes = [{x.name: x.attr for x in own} for own in main.attributes[key]]
            for own, x in zip(attributes, types, strict=True):
                if tuple(x.shape) == shape and isinstance(x.element_type, ir.FloatType):
                    own |= mark
            main.attributes[key] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, attributes)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="compile just the steps that contain this text")
    parser.add_argument("--dense", action="store_true", help="compile dense optax's step too")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    columns = "Temporaries, MiB", "Launches", "Loops", "Branches", "Compiling, s"
    header(f"Compiled for an H100 by JAX {jax.__version__}", "Step", *columns)
    named = every_case() | mesh_cases()
    if readiness.IS_WANTED and jax.__version_info__ >= offload.OLDEST_JAX:
        named |= {name: x.case for name, x in large_cases.offloaded_cases().items()}
    for name, case in named.items():
        for title, own in [(name, case), ("The same in dense optax", args.dense and case.dense)]:
            if own and args.only in name:
                x = compile_case(own)
                counts = x.launches, x.loops, x.count("conditional")
                row(title, f"{x.temporaries / MIB:,.0f}", *counts, f"{x.seconds:.1f}")


if __name__ == "__main__":
    main()
