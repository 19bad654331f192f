from .gradients import Tuned, influence, tune
from .grids import penalties
from .leave_one_out import LeaveOneOut, leave_one_out
from .many import fit_many, path
from .resampling import BootstrapInterval, bootstrap_interval
from .scoreboard import Search
from .search import grid_search
from .splits import Splits, bootstrap, forward, group_kfold, kfold, stratified_kfold
from .validation import CrossValidation, cross_validate
from .weights import balanced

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
