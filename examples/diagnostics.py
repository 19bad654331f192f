"""Heart disease (Rousseauw et al., 1983): a logistic regression, judged on held-out rows."""

import matplotlib.pyplot as plt
import pandas as pd
from _data import DATA
from _figures import legend_below, save

import jaxsl as sl
from jaxsl import plot

X = pd.read_csv(DATA / "saheart" / "saheart.csv")
X["famhist"] = X["famhist"] == "Present"
y = X.pop("chd").map({0: "healthy", 1: "ill"})
train = (X[::2], y[::2])
test = (X[1::2], y[1::2])

result = sl.fit(sl.LogisticRegression(), *train)
print(result)

figure, panels = plt.subplots(1, 3, figsize=(10, 4.2), layout="constrained")
plot.roc(result, *train, label="training rows", ax=panels[0])
plot.roc(result, *test, label="held-out rows", ax=panels[0])
plot.calibration(result, *test, bins=6, ax=panels[1])
plot.confusion_matrix(result, *test, ax=panels[2])
titles = ["ROC curves", "Calibration, held-out rows", "Counts of held-out rows"]
for ax, title in zip(panels, titles, strict=True):
    ax.set_title(title)
panels[1].lines[0].set_label("chance (left), perfect calibration (middle)")
panels[1].lines[1].set_color("C1")
figure.suptitle("Heart disease: a logistic regression fitted to 231 men, and judged on 231 others")
legend_below(figure)
save(figure, "diagnostics")
