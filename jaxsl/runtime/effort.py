"""How hard XLA works on a program, judged from its jaxpr and so the same in every run."""

import os
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxsl.runtime.placement import on_cpu

# The first level runs as fast as the default, and compiles in a fifth less time. Code is generated
# in several parts at once, and each part has its own memory maps.
_OPTIMISED = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_parallel_codegen_split_count": min(8, os.cpu_count() or 1),
}
# XLA's older CPU code generator, which later releases lack, takes half the time. Its code is as
# fast, except for the gathers of a sparse product and the powers in an optimiser's update.
_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ <= (0, 10, 2) else {}
_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
# On a CPU, XLA takes as long to optimise one equation as optimising saves on this many numbers.
_NUMBERS_PER_EQUATION = 300_000
# A program stays unoptimised if one run then loses less than this share of optimising's time.
_MOST_LOST = 1 / 8
# Newton's method takes about seven steps, and a line search one or two.
_TYPICAL_ITERATIONS = 4
# These make no new numbers, or only a few, whatever the size of their result.
_VIEWS = ("reshape", "squeeze", "stop_gradient", "optimization_barrier", "dynamic_update_slice")


def compiler_options(jaxpr: Jaxpr, structure: Any) -> dict[str, Any]:
    if not on_cpu():
        return {}
    if share_of_optimising(jaxpr, structure) < _MOST_LOST:
        return _UNOPTIMISED | _GENERATOR
    return _OPTIMISED | ({} if _needs_newer_generator(structure) else _GENERATOR)


def _needs_newer_generator(structure: Any) -> bool:
    """Whether some argument's class says so."""
    node = structure.node_data()
    inner = map(_needs_newer_generator, structure.children())
    return bool(node) and (getattr(node[0], "needs_newer_generator", False) or any(inner))


class _Size(NamedTuple):
    equations: int
    numbers: int


_MEASURED: WeakKeyDictionary[Jaxpr, _Size] = WeakKeyDictionary()


def share_of_optimising(jaxpr: Jaxpr, structure: Any) -> float:
    """The time that one unoptimised run loses, as a share of the time that optimising takes.

    A jaxpr does not say how long its loops run. An argument whose class has `relative_work`, such
    as a first-order solver, multiplies the estimate by it.
    """
    size = _measure(jaxpr)
    work = size.numbers * _relative_work(structure)
    return work / (_NUMBERS_PER_EQUATION * max(1, size.equations))


def _measure(jaxpr: Jaxpr) -> _Size:
    if jaxpr not in _MEASURED:
        sizes = [_measure_equation(equation) for equation in jaxpr.eqns]
        equations = sum(size.equations for size in sizes)
        _MEASURED[jaxpr] = _Size(equations, sum(size.numbers for size in sizes))
    return _MEASURED[jaxpr]


def _measure_equation(equation: JaxprEqn) -> _Size:
    name = equation.primitive.name
    inner = [_measure(jaxpr) for jaxpr in jaxprs_in_params(equation.params)]
    if not inner:
        made = sum(getattr(result.aval, "size", 0) for result in equation.outvars)
        return _Size(1, 0 if name in _VIEWS else made)
    repeats = _TYPICAL_ITERATIONS if name == "while" else equation.params.get("length", 1)
    equations = sum(size.equations for size in inner)
    return _Size(equations, repeats * max(size.numbers for size in inner))


def _relative_work(structure: Any) -> int:
    """That of the outermost class that states one."""
    node = structure and structure.node_data()
    if not node:
        return 1
    inner = map(_relative_work, structure.children())
    return getattr(node[0], "relative_work", None) or max(inner, default=1)
