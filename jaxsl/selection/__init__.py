"""Many fits as one compiled program: resampling, searches, and tuning by gradient."""

from jaxsl.selection.gradients import Tuned, influence, tune
from jaxsl.selection.grids import penalties
from jaxsl.selection.leave_one_out import LeaveOneOut, leave_one_out
from jaxsl.selection.many import fit_many, path
from jaxsl.selection.resampling import BootstrapInterval, bootstrap_interval
from jaxsl.selection.scoreboard import Search
from jaxsl.selection.search import grid_search
from jaxsl.selection.splits import Splits, bootstrap, forward, group_kfold, kfold, stratified_kfold
from jaxsl.selection.validation import CrossValidation, cross_validate
from jaxsl.selection.weights import balanced

__all__ = [
    "BootstrapInterval",
    "CrossValidation",
    "LeaveOneOut",
    "Search",
    "Splits",
    "Tuned",
    "balanced",
    "bootstrap",
    "bootstrap_interval",
    "cross_validate",
    "fit_many",
    "forward",
    "grid_search",
    "group_kfold",
    "influence",
    "kfold",
    "leave_one_out",
    "path",
    "penalties",
    "stratified_kfold",
    "tune",
]
