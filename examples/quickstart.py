"""Who meant to vote for Dole over Clinton? A table goes in; a summary and a picture come out.

The data are 944 respondents to the American National Election Studies of 1996 (public domain).
"""

from pathlib import Path

from statsmodels.datasets import anes96

import jaxsl as sl
from jaxsl import plot

voters = anes96.load_pandas().data
voters = voters.rename(columns={"selfLR": "conservatism", "income": "income_band"})  # 1-7, 1-24
voters["vote"] = voters["vote"].map({0: "Clinton", 1: "Dole"})

result = sl.fit(
    sl.LogisticRegression(), voters, "vote ~ conservatism + income_band + spline(age, 3)"
)
print(sl.inference.summary(result, voters))

new = {"conservatism": [2, 6], "income_band": [20, 20], "age": [30, 60]}
print("\nTwo new voters:", sl.predict(result, new))
print("Chance of Dole:", sl.predict_proba(result, new)[:, 1])

figure = plot.terms(result, voters)[0].figure
figure.suptitle("Effects on the log odds of a vote for Dole over Clinton, with 95% bands")
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/quickstart.png", dpi=100)
print("wrote figures/quickstart.png")
