"""Claims per year of cover, on a simulated motor portfolio: a Poisson model with an offset."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from _figures import legend_under, save

import jaxsl as sl
from jaxsl import plot

rng = np.random.default_rng(0)
n_policies = 10_000
X = pd.DataFrame(
    {
        "driver under 25": rng.random(n_policies) < 0.12,
        "urban": rng.random(n_policies) < 0.55,
        "car age, decades": rng.gamma(3, 0.25, n_policies),
        "red car": rng.random(n_policies) < 0.1,
    }
)
truth = np.array([0.6, 0.3, -0.2, 0])
years = rng.uniform(0.1, 1, n_policies)
claims = rng.poisson(years * np.exp(-1.8 + X.to_numpy(float) @ truth))
policies = X.assign(claims=claims, log_years=np.log(years))

result = sl.fit(sl.Linear(sl.losses.Poisson()), policies, "claims", offset="log_years")
table = sl.inference.summary(result, policies)
print(table)
print("\nclaims a year for the first three policies:", sl.predict(result, X[:3], offset=0))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
plot.coefficients(table, label="estimate", ax=left)
left.plot(truth, range(len(truth)), "kx", label="truth")
left.set_title("Effects on the log of the claim rate")
legend_under(left)
plot.residuals(result, policies, kind="deviance", ax=right)
right.set(title="Residuals: curves of 0, 1, 2 and 3 claims", xlabel="predicted claims")
figure.suptitle(f"Poisson regression on {n_policies:,} simulated motor policies")
save(figure, "claim_frequency")
