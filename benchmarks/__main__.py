"""Run the benchmarks: every public module of this package is a suite with a list of CASES."""

import argparse
import importlib
import itertools
import os
import pkgutil
import platform
from pathlib import Path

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


def machine():
    import jax

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {cores} cores, "
        f"Python {platform.python_version()}"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"prefixes of suite.case: {', '.join(SUITES)}")
    parser.add_argument(
        "--write",
        action="store_true",
        help="rewrite the manual's tables and chart, for the suites named or all that it shows",
    )
    parser.add_argument("--table", type=Path, help="write the results to this file, as Markdown")
    arguments = parser.parse_args()
    # Only now, so that the help needs nothing installed.
    from benchmarks import _page
    from benchmarks._harness import report

    names = tuple(arguments.names)
    if arguments.write:
        shown = tuple(_page.sections())
        if not set(names) <= set(shown):
            parser.error(f"--write takes whole suites, of {', '.join(shown)}")
        names = tuple(f"{suite}." for suite in names or shown)
    chosen = cases_named(names or ("",))
    if not chosen:
        parser.error(f"no benchmark starts with any of {names}")
    tables = [machine()]
    print(*tables)
    for suite, cases in itertools.groupby(chosen, lambda name: name.partition(".")[0]):
        results = []
        for name in cases:
            case = chosen[name]
            print(f"\n{name}: {case.__doc__}", flush=True)
            rows = list(case())
            report(rows)
            results.append((case, rows))
        tables.append(_page.describe(results))
        if arguments.write:
            _page.write(suite, f"{tables[-1]}\n\nMeasured with {tables[0]}.")
        if arguments.table:
            arguments.table.write_text("\n\n".join(tables) + "\n")
    if arguments.write:
        _page.draw()


main()
