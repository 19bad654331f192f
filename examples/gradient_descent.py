"""Step sizes beside Newton's method, convex beside bumpy, and the temperature of a softmax."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from _figures import legend_below, save

import jaxsl as sl
from jaxsl import plot

rng = np.random.default_rng(0)
x = rng.uniform(-1, 4, 100)
figure = plt.figure(figsize=(10, 7.2), layout="constrained")
top, bottom = figure.subfigures(2)
(steps, progress) = top.subplots(1, 2)
(convex, bumpy, bars) = bottom.subplots(1, 3)

# One logistic regression, four ways. Under jit, running out of steps is a status and no warning.
X = x[:, None]
labels = x - 1.5 + rng.logistic(size=100) > 0
short = {"max_iter": 30, "history": True}
solvers = {
    "step 4: too large": sl.solvers.GradientDescent(step_size=4.0, **short),
    "step 0.1: too small": sl.solvers.GradientDescent(step_size=0.1, **short),
    "line search": sl.solvers.GradientDescent(**short),
    "Newton": sl.solvers.Newton(**short),
}
model = sl.LogisticRegression()
start = sl.LinearParams(jnp.array([-0.5]), jnp.array(1.0))
fit = jax.jit(lambda solver: sl.fit(model.replace(solver=solver), X, labels, init=start))
runs = {name: fit(solver) for name, solver in solvers.items()}
plot.solver_steps(lambda params: sl.objective(model, params, X, labels), runs, ax=steps)
plot.convergence(runs, ax=progress)
steps.set(title="Up to 30 steps on one logistic regression", xlabel="slope")
progress.set_title("How near each gets to the minimum")
legend_below(top)

# The same squared error, from five starts: one answer for a line, and several for a wave.
y = np.sin(2.5 * x) + 0.3 * rng.normal(size=100)
starts = jnp.array([[-1.4, 0.8], [0.5, -0.9], [2, 0.9], [3.9, -0.8], [5.6, 0.7]])
descent = sl.solvers.GradientDescent(step_size=0.1, max_iter=150, history=True)


def line_error(p):
    return jnp.mean((p[0] * x + p[1] - y) ** 2) / 2


def wave_error(p):
    return jnp.mean((jnp.sin(p[0] * x) + p[1] - y) ** 2) / 2


for ax, error, title in (
    (convex, line_error, "Fitting a x + b: one minimum"),
    (bumpy, wave_error, "Fitting sin(a x) + b: local minima"),
):
    ends, infos = jax.vmap(lambda p, error=error: sl.minimize(error, p, solver=descent))(starts)
    plot.solver_steps(error, infos, limits=((-2, 6.6), (-2, 1.5)), ax=ax)
    for line in ax.lines:
        line.set_label(None)
    ax.plot(*starts.T, "ko", ms=8, fillstyle="none", label="start")
    ax.plot(*ends.T, "k*", label="end")
    ax.plot([], [], color="0.7", label="contours of the objective")
    ax.set(title=title, xlabel="a", ylabel="b")
    print(f"{title}; errors at the end:", *(f"{value:.2f}" for value in infos.objective))

scores = jnp.array([3.0, 0.0, 1.0])
temperatures = jnp.array([0.25, 1, 2, 5, 25])
chances = jax.vmap(lambda t: sl.losses.Softmax(temperature=t).probabilities(scores))(temperatures)
places = np.arange(len(temperatures))
for k, score in enumerate(scores):
    bars.bar(places + 0.27 * (k - 1), chances[:, k], 0.27, label=f"score {score:g}")
bars.set_xticks(places, [f"{t:g}" for t in temperatures])
bars.set(title="Softmax of three scores", xlabel="temperature", ylabel="probability")
legend_below(bottom)
save(figure, "gradient_descent")
