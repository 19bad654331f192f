"""Claims per year of cover, on a simulated motor portfolio: a Poisson model with an offset."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from _figures import save

import jaxsl as sl

rng, n_policies = np.random.default_rng(0), 10_000
X = pd.DataFrame(
    {
        "driver under 25": rng.random(n_policies) < 0.12,
        "urban": rng.random(n_policies) < 0.55,
        "car age, decades": rng.gamma(3, 0.25, n_policies),
        "red car": rng.random(n_policies) < 0.1,
    }
)
truth, years = np.array([0.6, 0.3, -0.2, 0]), rng.uniform(0.1, 1, n_policies)
claims = rng.poisson(years * np.exp(-1.8 + X.to_numpy(float) @ truth))

result = sl.fit(sl.Linear(sl.losses.Poisson()), X, claims, offset=np.log(years))
table = sl.inference.summary(result, X, claims, offset=np.log(years))
print(table)
print("\nclaims a year for the first three policies:", sl.predict(result, X[:3], offset=0))

ratios, ends = np.exp(table.coef[1:]), np.exp(table.conf_int[1:])
figure, axes = plt.subplots(figsize=(6.5, 3), layout="constrained")
axes.errorbar(ratios, table.names[1:], xerr=np.abs(ends.T - ratios), fmt="o", label="95% interval")
axes.plot(np.exp(truth), table.names[1:], "kx", label="truth")
axes.axvline(1, color="grey", linewidth=0.8)
axes.set(xlabel="ratio of claim rates")
axes.legend()
save(figure, "claim_frequency")
