"""Runs the benchmarks and prints Markdown tables. Close other programs first."""

import argparse
import contextlib
import importlib.metadata
import os
import pathlib
import platform
import re

import jax
import overheads
import sweeps

import jaxops


def describe_machine() -> None:
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())[0]
    versions = [f"Python {platform.python_version()}"]
    for package in ("jax", "optax", "tensorflow-cpu", "torch", "fbgemm-gpu-cpu"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    print(f"{cpu}, {os.cpu_count()} cores; JAX on {jax.devices()[0].device_kind}")
    print(", ".join(versions), "with" if jaxops.has_kernels() else "without", "the native kernels")
    print("Times are medians, with the quartiles in brackets.")


def main() -> None:
    def against_peers() -> None:
        import peers  # Only this part needs TensorFlow and PyTorch.

        peers.run(args.only)

    parts = {
        "peers": against_peers,
        "sizes": lambda: sweeps.table_sizes(args.plot),
        "variations": sweeps.variations,
        "scan": sweeps.inside_scan,
        "independence": sweeps.table_independence,
        "stages": sweeps.stages,
        "memory": overheads.memory,
        "compile": overheads.compile_time,
        "tables": overheads.compile_many_tables,
        "eager": overheads.eager_calls,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    parser.add_argument("--only", default="", help="run just the peer rows that contain this text")
    parser.add_argument("--plot", type=pathlib.Path, help="save step time against table size here")
    args = parser.parse_args()
    describe_machine()
    for name in args.parts:
        parts[name]()


if __name__ == "__main__":
    main()
