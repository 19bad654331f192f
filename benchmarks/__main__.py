"""Run the benchmarks: every public module of this package is a suite with a list of CASES."""

import argparse
import importlib
import os
import pkgutil
import platform
from pathlib import Path

import jax

from benchmarks._harness import report


def all_cases():
    suites = pkgutil.iter_modules([str(Path(__file__).parent)])
    return {
        f"{suite.name}.{case.__name__}": case
        for suite in suites
        if not suite.name.startswith("_")
        for case in importlib.import_module(f"benchmarks.{suite.name}").CASES
    }


def main():
    cases = all_cases()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"prefixes of: {', '.join(cases)}")
    names = tuple(parser.parse_args().names) or ("",)
    chosen = {name: case for name, case in cases.items() if name.startswith(names)}
    if not chosen:
        parser.error(f"no benchmark starts with any of {names}")
    print(
        f"jax {jax.__version__} on {jax.devices()[0].device_kind}, "
        f"{len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count()} "
        f"cores, Python {platform.python_version()}"
    )
    for name, case in chosen.items():
        print(f"\n{name}: {case.__doc__}", flush=True)
        report(list(case()))


main()
