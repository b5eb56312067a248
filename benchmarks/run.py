"""Runs the benchmarks and prints Markdown tables. Close other programs first."""

import argparse
import pathlib

from harness import describe_machine
from parts import against_dense, idle_steps, overheads, peaks, raw_ids, stacks, storage, sweeps


def main() -> None:
    def against_peers() -> None:
        from parts import peers  # Only this part needs TensorFlow and PyTorch.

        peers.run(args.only)

    parts = {
        "peers": against_peers,
        "trainer": idle_steps.run,
        "dense": against_dense.sweep,
        "choice": against_dense.both_steps,
        "first": against_dense.first_result,
        "stacks": stacks.run,
        "grids": stacks.grids,
        "vocabulary": raw_ids.run,
        "resets": raw_ids.resets,
        "storage": storage.run,
        "sizes": lambda: sweeps.table_sizes(args.plot),
        "variations": sweeps.variations,
        "scan": sweeps.inside_scan,
        "independence": sweeps.table_independence,
        "stages": sweeps.stages,
        "memory": overheads.memory,
        "peaks": peaks.run,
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
