"""The classic tables, coded as R codes them."""

import numpy as np
import pandas as pd

from tests.support import expected, read_csv


def coded(frame, terms, factors=()):
    """The columns that R's `terms` name, without the intercept."""
    frame = frame.astype(dict.fromkeys(factors, str))
    indicators = pd.get_dummies(frame, prefix_sep="", dtype=float)
    names = [term.replace("factor(", "").replace(")", "") for term in terms[1:]]
    return indicators.reindex(columns=names, fill_value=0.0).astype(float)


def saheart():
    frame, reference = read_csv("saheart/saheart.csv"), expected("saheart")["R"]["table_4_2"]
    return coded(frame, reference["terms"]), frame["chd"], reference


def prostate():
    """Standardised on all the rows, then split: X and y to train on, and to test on."""
    frame = read_csv("prostate/prostate.csv")
    train, y = frame.pop("train"), frame.pop("lpsa")
    X = (frame - frame.mean()) / frame.std()
    return X[train], y[train], X[~train], y[~train]


def adult(part, terms):
    frame = read_csv(f"adult/{part}.csv").dropna()
    return coded(frame.drop(columns="income"), terms), frame["income"]


def insurance():
    frame, reference = read_csv("insurance/insurance.csv"), expected("insurance")["R"]
    X = coded(frame, reference["poisson"]["terms"], factors=["District"])
    return X, frame["Claims"], np.log(frame["Holders"]), reference


def car_claims(fit):
    frame, reference = read_csv("car_claims/car_claims.csv"), expected("car_claims")["R"][fit]
    frame = frame if fit == "frequency" else frame[frame["clm"] == 1]
    return frame, coded(frame, reference["terms"], factors=["veh_age", "agecat"]), reference


def prestige():
    table = read_csv("prestige/prestige.csv").dropna()
    X = table[["education", "income", "women", "type"]]
    return X, table["prestige"], expected("prestige")["R"]


def biochemists():
    table = read_csv("biochemists/biochemists.csv")
    return table.drop(columns="art"), table["art"], expected("biochemists")["R"]


def wvs():
    table = read_csv("wvs/wvs.csv")
    order = pd.CategoricalDtype(["Too Little", "About Right", "Too Much"])
    return table.drop(columns="poverty"), table["poverty"].astype(order), expected("wvs")["R"]


def hitters():
    table = read_csv("hitters/hitters.csv")
    # glmnet was given R's model matrix, which leaves out each factor's first level.
    X = pd.get_dummies(table.drop(columns="Salary"), drop_first=True, prefix_sep="", dtype=float)
    return X, table["Salary"], expected("hitters")["R"]
