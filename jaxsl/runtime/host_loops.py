"""Running a large program with its outer loops on the host, for a quick first answer.

Nearly all of a large fit's time goes to a few passes over the rows, and nearly all of its compiling
to the small steps between them. So the program is cut at its loops and branches. Each straight part
is compiled when it is first reached, and optimised only if its own work repays that. The parts are
cut from the one traced program, so they share its mathematics.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxsl.runtime.effort import TYPICAL_ITERATIONS, is_heavy

Function = Callable[..., Sequence[Any]]
# Takes a straight part, and about how many times it will run.
Compile = Callable[[ClosedJaxpr, int], Function]

# Where each primitive that only calls a jaxpr keeps it.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


def has_heavy_loops(program: ClosedJaxpr) -> bool:
    return any(_is_driven(equation) for equation in _Body(program).equations)


def host_driven(program: ClosedJaxpr, compile: Compile, n_runs: int = 1) -> Function:
    """The program as a function of flat arrays. `compile` makes one of each straight part."""
    body = _Body(program)
    parts = list(_parts(body.equations))
    steps = []
    for index, part in enumerate(parts):
        later = [atom for rest in parts[index + 1 :] for eq in rest for atom in eq.invars]
        needed = set(_variables([*later, *body.results]))
        spent = {v for equation in part for v in _variables(equation.invars)} - needed
        steps.append((*_step(part, needed, program.jaxpr, compile, n_runs), spent))

    def run(*args: Any) -> list[Any]:
        values = body.constants | dict(zip(body.inputs, args, strict=True))

        def read(atom: Any) -> Any:
            dtype = atom.aval.dtype
            return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

        for function, inputs, outputs, spent in steps:
            values.update(zip(outputs, function(*map(read, inputs)), strict=True))
            for variable in spent:
                values.pop(variable, None)
        return [read(atom) for atom in body.results]

    return run


class _Body:
    """A program's equations with its heavy calls written out, less those that nothing uses."""

    def __init__(self, program: ClosedJaxpr) -> None:
        self.inputs = [Var(variable.aval) for variable in program.jaxpr.invars]
        self.constants: dict[Var, Any] = {}
        self.equations: list[JaxprEqn] = []
        self.results = self._inline(program, self.inputs)
        self.equations = _live(self.equations, self.results)

    def _inline(self, program: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
        jaxpr = program.jaxpr
        names = dict(zip(jaxpr.invars, args, strict=True))
        for variable, value in zip(jaxpr.constvars, program.consts, strict=True):
            names[variable] = Var(variable.aval)
            self.constants[names[variable]] = value

        def renamed(atoms: Sequence[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            name = equation.primitive.name
            inputs = renamed(equation.invars)
            if name in _CALLS and is_heavy(equation):
                outputs = self._inline(equation.params[_CALLS[name]], inputs)
            elif self._changes_nothing(name, inputs):
                outputs = inputs  # As the result of a part, X would be copied.
            else:
                outputs = [Var(variable.aval) for variable in equation.outvars]
                self.equations.append(equation.replace(invars=inputs, outvars=outputs))
            names.update(zip(equation.outvars, outputs, strict=True))
        return renamed(jaxpr.outvars)

    def _changes_nothing(self, name: str, inputs: Sequence[Any]) -> bool:
        if name == "optimization_barrier":
            return set(_variables(inputs)) <= set(self.inputs)
        return name == "stop_gradient"


def _live(equations: list[JaxprEqn], results: Sequence[Any]) -> list[JaxprEqn]:
    needed = set(_variables(results))
    kept = []
    for equation in reversed(equations):
        if equation.effects or needed.intersection(equation.outvars):
            kept.append(equation)
            needed.update(_variables(equation.invars))
    return kept[::-1]


def _parts(equations: list[JaxprEqn]) -> Iterator[list[JaxprEqn]]:
    """Each heavy loop or branch alone, and the runs of equations between them."""
    run: list[JaxprEqn] = []
    for equation in equations:
        if equation.primitive.name in ("while", "cond", "scan") and is_heavy(equation):
            if run:
                yield run
            yield [equation]
            run = []
        else:
            run.append(equation)
    if run:
        yield run


def _step(
    part: list[JaxprEqn], needed: set[Var], whole: Jaxpr, compile: Compile, n_runs: int
) -> tuple[Function, Sequence[Any], Sequence[Var]]:
    """A function, with the atoms that it reads and the variables that it sets."""
    first = part[0]
    if _is_driven(first):
        drive = _loop if first.primitive.name == "while" else _branch
        return drive(first, compile, n_runs), first.invars, first.outvars
    made = [variable for equation in part for variable in equation.outvars]
    read = dict.fromkeys(v for equation in part for v in _variables(equation.invars))
    own = set(made)
    inputs = [variable for variable in read if variable not in own]
    outputs = [variable for variable in made if variable in needed]
    effects = frozenset().union(*(equation.effects for equation in part))
    jaxpr = Jaxpr([], inputs, outputs, part, effects, whole.debug_info.with_unknown_names())
    return compile(ClosedJaxpr(jaxpr, []), n_runs), inputs, outputs


def _loop(equation: JaxprEqn, compile: Compile, n_runs: int) -> Function:
    params = equation.params
    is_going = host_driven(params["cond_jaxpr"], compile, TYPICAL_ITERATIONS)
    advance = host_driven(params["body_jaxpr"], compile, TYPICAL_ITERATIONS)
    n_test = params["cond_nconsts"]
    n_fixed = n_test + params["body_nconsts"]

    def run(*args: Any) -> Sequence[Any]:
        state: Sequence[Any] = args[n_fixed:]
        while is_going(*args[:n_test], *state)[0]:
            state = advance(*args[n_test:n_fixed], *state)
        return state

    return run


def _branch(equation: JaxprEqn, compile: Compile, n_runs: int) -> Function:
    branches = [host_driven(branch, compile, n_runs) for branch in equation.params["branches"]]
    return lambda index, *args: branches[int(index)](*args)


def _is_driven(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name == "while":
        # Under vmap a loop may have a test for each entry, which the host cannot follow.
        return is_heavy(equation) and not equation.params["cond_jaxpr"].out_avals[0].shape
    return name == "cond" and is_heavy(equation)


def _variables(atoms: Sequence[Any]) -> Iterator[Var]:
    return (atom for atom in atoms if not isinstance(atom, Literal))
