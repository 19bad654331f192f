"""Run the benchmarks: every public module of this package is a suite with a list of CASES."""

import argparse
import importlib
import os
import pkgutil
import platform
from pathlib import Path

import jax

from benchmarks._harness import report

SUITES = [s.name for s in pkgutil.iter_modules([str(Path(__file__).parent)]) if s.name[0] != "_"]


def cases_named(prefixes):
    """Only the chosen suites are imported, so only their peers need be installed."""
    heads = tuple(prefix.partition(".")[0] for prefix in prefixes)
    cases = {
        f"{suite}.{case.__name__}": case
        for suite in SUITES
        if suite.startswith(heads)
        for case in importlib.import_module(f"benchmarks.{suite}").CASES
    }
    return {name: case for name, case in cases.items() if name.startswith(prefixes)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"prefixes of suite.case: {', '.join(SUITES)}")
    names = tuple(parser.parse_args().names) or ("",)
    chosen = cases_named(names)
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
