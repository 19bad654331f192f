"""Heart disease (Rousseauw et al., 1983): a logistic regression, judged on held-out rows."""

import matplotlib.pyplot as plt
import pandas as pd
from _data import DATA
from _figures import save

import jaxsl as sl
from jaxsl import plot

X = pd.read_csv(DATA / "saheart" / "saheart.csv")
X["famhist"] = X["famhist"] == "Present"
y = X.pop("chd").map({0: "healthy", 1: "ill"})
train = (X[::2], y[::2])
test = (X[1::2], y[1::2])

result = sl.fit(sl.LogisticRegression(), *train)
print(result)

figure, panels = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
plot.roc(result, *train, label="training rows", ax=panels[0])
plot.roc(result, *test, label="other rows", ax=panels[0])
plot.calibration(result, *test, bins=6, ax=panels[1])
plot.confusion_matrix(result, *test, ax=panels[2])
save(figure, "diagnostics")
