"""Checks jaxops on JAX's default device, then times it beside optax, PyTorch and FBGEMM.

On a GPU it does both with the CUDA kernels and without them, whatever JAXOPS_KERNELS says. A peer
that is not installed is left out. The large steps need 60 GB of the device's memory, or a --scale.
"""

import argparse
import functools
import os
import time
from collections.abc import Iterator
from typing import TypeVar

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the device.

import cases
import device_checks
import device_offload
import device_times
import jax
import large_cases
from harness import Work, describe_machine

from jaxops.backends.cuda.offload import why_not_available

T = TypeVar("T")
PARTS = "checks", "large", "offload", "tuning", "small", "peers"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument("--only", default="", help="of the whole steps, those that have this text")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the tables that are timed")
    parser.add_argument("--minutes", type=float, default=7, help="no timing starts after this")
    parser.add_argument(
        "--device-share",
        type=float,
        default=0.1,
        help="of the GPU's memory, what JAX gets while it trains a table larger than that",
    )
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes

    def picked(named: dict[str, T]) -> dict[str, T]:
        return {name: x for name, x in named.items() if args.only in name}

    def in_time(named: dict[str, T]) -> Iterator[tuple[str, T]]:
        for name, x in picked(named).items():
            if time.monotonic() < deadline:
                yield name, x
            else:
                print(f"Not timed, as --minutes have passed: {name}", flush=True)

    describe_machine()
    small_cases = functools.partial(cases.all_cases, num_devices=jax.device_count())
    if "checks" in args.parts:
        passed = [
            device_checks.check_kernels(),
            device_checks.check_steps(picked(small_cases(device_checks.ROWS))),
        ]
        if not all(passed):
            raise SystemExit("A check failed, so nothing is timed. Please report this output.")
        print("\nEvery check passed.", flush=True)

    rows = int(args.scale * Work.rows)
    small, large = small_cases(rows), large_cases.all_cases(args.scale)
    if "large" in args.parts:
        peers = device_times.time_large_peers(in_time(large))
        device_times.time_large(in_time(large), peers)
    if "offload" in args.parts and (lack := why_not_available()):
        print(f"\nNothing is offloaded, since that needs {lack}.", flush=True)
    elif "offload" in args.parts:
        if not (
            device_offload.check_results() and device_offload.check_in_a_process(args.device_share)
        ):
            raise SystemExit("An offloaded run failed its check. Please report this output.")
        device_offload.time_steps(in_time(large_cases.offloaded_cases(args.scale)))
    if "tuning" in args.parts:
        every = small | {name: x.case for name, x in large.items()}
        device_times.try_tunings(in_time({name: every[name] for name in device_times.TUNINGS}))
    if "small" in args.parts:
        device_times.time_small(in_time(small), rows)
    if "peers" in args.parts:
        device_times.time_small_peers(in_time(device_times.SMALL_PEERS), rows)


if __name__ == "__main__":
    main()
