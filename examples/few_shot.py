"""Features for few-shot classification, learned by gradient through a ridge, softmax or SVM head.

Each episode fits a head to two images of each of three digits, and is scored on other images. The
features are learned on the digits 0 to 6, and tested on new episodes of those and of 7, 8 and 9.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxsl as sl

WAYS = 3
SHOTS = 2
QUERIES = 8
HEADS = {
    "ridge": sl.OneVsRest(sl.LinearRegression(l2=0.1)),
    "softmax": sl.SoftmaxRegression(l2=0.1),
    "SVM": sl.Linear(sl.losses.MulticlassHinge(), l2=0.1, fit_intercept=False),
}

rng = np.random.default_rng(0)
pixels, digits = load_digits(return_X_y=True)
pixels = (pixels - pixels.mean(axis=0)) / 16
by_digit = np.stack([pixels[digits == digit][:174] for digit in range(10)])
shot_labels = np.tile(np.arange(WAYS), SHOTS)
query_labels = np.tile(np.arange(WAYS), QUERIES)


def episodes(images, count):
    """(count, rows, pixels), where the rows go through the episode's digits in turn."""

    def episode():
        chosen = rng.permutation(len(images))[:WAYS]
        rows = rng.permutation(images.shape[1])[: SHOTS + QUERIES]
        return images[chosen][:, rows].swapaxes(0, 1).reshape(-1, images.shape[2])

    return np.stack([episode() for _ in range(count)])


def query_scores(head, weights, episode):
    features = jnp.tanh(episode @ weights)
    result = sl.fit(head, features[: WAYS * SHOTS], shot_labels)
    return sl.decision_function(result, features[WAYS * SHOTS :])


def run(name, head):
    optimiser = optax.adam(0.01)

    def loss_and_accuracy(weights, batch):
        scores = jax.vmap(lambda episode: query_scores(head, weights, episode))(batch)
        labels = jnp.broadcast_to(query_labels, scores.shape[:2])
        loss = optax.softmax_cross_entropy_with_integer_labels(3 * scores, labels).mean()
        return loss, jnp.mean(scores.argmax(axis=2) == labels)

    @jax.jit
    def step(weights, memory, batch):
        gradient, accuracy = jax.grad(loss_and_accuracy, has_aux=True)(weights, batch)
        update, memory = optimiser.update(gradient, memory)
        return optax.apply_updates(weights, update), memory, accuracy

    first = weights = jax.random.normal(jax.random.key(0), (64, 16)) / 4
    memory = optimiser.init(weights)
    for _ in range(200):
        weights, memory, _ = step(weights, memory, episodes(by_digit[:7, ::2], 16))
    for title, batches in tests.items():
        before, after = (
            np.mean([step(w, memory, b)[2] for b in batches]) for w in (first, weights)
        )
        print(f"{name:8} {title:24} {before:.1%} right with random features, {after:.1%} learned")


tests = {
    "new images of 0 to 6:": [episodes(by_digit[:7, 1::2], 16) for _ in range(20)],
    "the unseen 7, 8 and 9:": [episodes(by_digit[7:], 16) for _ in range(20)],
}
for name, head in HEADS.items():
    run(name, head)
