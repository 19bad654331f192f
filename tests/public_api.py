"""Everything public, read from the export lists."""

import dataclasses
import enum
import importlib
import inspect

import jaxsl as sl
from jaxsl.core.model import Model
from jaxsl.core.status import History
from jaxsl.distances.base import Distance
from jaxsl.distances.shape_context import ShapeMatch
from jaxsl.features.base import Transform
from jaxsl.inference.estimates import Estimates
from jaxsl.inference.group_effects import Spread
from jaxsl.inference.influence import Diagnostics
from jaxsl.inference.joint_table import Tests
from jaxsl.inference.smooth_tests import Smooths
from jaxsl.models.lda import LDAParams
from jaxsl.models.linear import JointParams
from jaxsl.models.ordinal import OrdinalParams
from jaxsl.models.pipeline import PipelineParams
from jaxsl.models.qda import QDAParams
from jaxsl.models.reduction import ReductionParams
from jaxsl.models.variances import RandomEffects
from jaxsl.search.nearest import Neighbors
from jaxsl.solvers.base import Solver
from jaxsl.solvers.line_search import LineSearch

NAMESPACES = (
    "jaxsl",
    *(f"jaxsl.{name}" for name in sl.__all__ if inspect.ismodule(getattr(sl, name))),
    "jaxsl.sklearn",
    "jaxsl.plot",
)
# Users read these, and have no need to name them.
RETURNED = (
    History,
    JointParams,
    OrdinalParams,
    LDAParams,
    QDAParams,
    PipelineParams,
    ReductionParams,
    Neighbors,
    ShapeMatch,
    Estimates,
    Tests,
    Diagnostics,
    RandomEffects,
    Smooths,
    Spread,
)
# Users build these and pass them in. Their other methods are the library's own protocols.
PASSED_IN = (
    Model,
    sl.losses.Loss,
    sl.penalties.Penalty,
    sl.penalties.Evidence,
    Solver,
    LineSearch,
    Transform,
    Distance,
    sl.features.PolynomialKernel,
)
SHOWN_METHODS = {
    sl.Model: ["learn", "scores"],
    sl.penalties.Penalty: ["value", "prox"],
    sl.OneVsRest: ["claims"],
    sl.distances.ShapeContext: ["match"],
}
BUILT_AND_READ = (sl.LinearParams, sl.selection.Splits)


def signature(function):
    """As it is written in a call: no annotations, and functions by their names."""

    def plain(parameter):
        default = parameter.default
        if inspect.isfunction(default):
            default = "..."
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature([plain(p) for p in parameters])).replace("'...'", "...")


def members(cls):
    """The attributes and methods of a result."""
    fields = [field.name for field in dataclasses.fields(cls)]
    names = dict.fromkeys([*fields, *(name for base in cls.__mro__ for name in vars(base))])
    return [
        name
        + (signature(getattr(cls, name)) if inspect.isfunction(getattr(cls, name, None)) else "")
        for name in names
        if not name.startswith("_") and name not in ("replace", "relative_work")
    ]


def declaration(name, value):
    """How a name is called, and what can be read from it."""
    if isinstance(value, sl.metrics.Metric):
        options = signature(value.formula).removeprefix("(scored")
        return f"{name}(y, prediction, *, sample_weight=None, classes=None{options}", []
    if value is sl.metrics.Metric:
        return name, ["needs", "greater_is_better", "using" + signature(value.using)]
    if not inspect.isclass(value):
        return name + signature(value), []
    if issubclass(value, enum.Enum):
        return name, [f"{member.name} = {member.value}" for member in value]
    if issubclass(value, Exception):
        return name, []
    if issubclass(value, PASSED_IN) or not dataclasses.is_dataclass(value):
        shown = [m + signature(getattr(value, m)) for m in SHOWN_METHODS.get(value, [])]
        return name + signature(value), shown
    return name + signature(value) * (value in BUILT_AND_READ), members(value)


def sections():
    for namespace in NAMESPACES:
        module = importlib.import_module(namespace)
        exported = {name: getattr(module, name) for name in module.__all__}
        yield namespace, {n: v for n, v in exported.items() if not inspect.ismodule(v)}
    yield "Returned by the verbs", {cls.__name__: cls for cls in RETURNED}


def home(title, value):
    """The module under which the reference lists a name of that section."""
    return title if title in NAMESPACES else value.__module__


def pinned_lines():
    for title, exported in sections():
        for name, value in exported.items():
            call, readable = declaration(name, value)
            prefix = f"{title}." if title in NAMESPACES else ""
            yield prefix + call
            yield from (f"{prefix}{name}.{member}" for member in readable)
