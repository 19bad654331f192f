from .gradients import Tuned, influence, tune
from .grids import penalties
from .judging import best
from .leave_one_out import LeaveOneOut, leave_one_out
from .many import fit_many, path
from .out_of_fold import CrossPrediction, cross_predict
from .resampling import BootstrapInterval, bootstrap_interval
from .scoreboard import Search
from .search import grid_search
from .split_conformal import ClassSets, Conformal, conformal
from .splits import Splits, bootstrap, forward, group_kfold, kfold, stratified_kfold
from .validation import CrossValidation, cross_validate
from .weights import balanced

__all__ = [
    "BootstrapInterval",
    "ClassSets",
    "Conformal",
    "CrossPrediction",
    "CrossValidation",
    "LeaveOneOut",
    "Search",
    "Splits",
    "Tuned",
    "balanced",
    "best",
    "bootstrap",
    "bootstrap_interval",
    "conformal",
    "cross_predict",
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
