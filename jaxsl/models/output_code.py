"""Error-correcting output codes."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.pytree import static
from jaxsl.losses.base import Binary
from jaxsl.losses.classification import Logistic
from jaxsl.models import codes
from jaxsl.models.reduction import Reduction, agreement

_DECODINGS = ("hamming", "loss")


class OutputCode(Reduction):
    """Classify K classes by an error-correcting code of two-class models.

    Each class has a codeword, a row of the code. Each member learns one column, and the codeword
    nearest to the members' answers decides. The (n, K) scores are minus the distances. There are no
    probabilities.

    `sl.fit` gives a `ReductionParams` in `params`, with the `members`' parameters, the `code`, and
    its `min_distance` s. Hamming decoding corrects any `(s - 1) // 2` wrong members.

    Args:
        base: the model for each column: a classifier, or a regression, which is fitted to -1 and
            +1.
        code: a row for each of the sorted classes, of 0 and 1, or of -1 and +1 with a 0 where a
            member leaves the class out. None is every split of up to 7 classes, and for more a
            Hadamard code of fewer than 2 K columns.
        decoding: "hamming" counts the members that disagree, and gives a tie to the summed margins.
            "loss" sums `loss(score, side)` over the members.
        loss: a two-class loss for that sum.

    Examples:
        Four classes can be split in seven ways, and any one member may then be wrong.

        >>> import numpy as np
        >>> import jaxsl as sl
        >>> X, y = np.eye(4), ["a", "b", "c", "d"]
        >>> result = sl.fit(sl.OutputCode(sl.LinearRegression()), X, y)
        >>> result.params.code.shape, result.params.min_distance
        ((4, 7), 4)
        >>> sl.predict(result, X).tolist()
        ['a', 'b', 'c', 'd']

    References:
        Dietterich and Bakiri (1995), "Solving multiclass learning problems via error-correcting
        output codes", *Journal of Artificial Intelligence Research*.

        Allwein, Schapire and Singer (2000), "Reducing multiclass to binary: a unifying approach for
        margin classifiers", *Journal of Machine Learning Research*.
    """

    code: Any = static(default=None)
    _: KW_ONLY
    decoding: str = static(default="hamming")
    loss: Binary = Logistic()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.code is not None:
            vars(self)["code"] = codes.read_code(self.code)
        if self.decoding not in _DECODINGS:
            raise ValueError(f"decoding must be one of {_DECODINGS}, not {self.decoding!r}.")
        if not isinstance(self.loss, Binary):
            raise TypeError(f"loss must be a two-class loss, such as Hinge(), not {self.loss!r}.")

    def code_for(self, n_classes: int) -> np.ndarray:
        if self.code is None:
            return codes.error_correcting(n_classes)
        if len(self.code) != n_classes:
            raise ValueError(
                f"code has {len(self.code)} rows, but there are {n_classes} classes; it needs one "
                "for each."
            )
        return np.array(self.code, np.int8)

    def decode(self, scores: Array, code: Array) -> Array:
        if self.decoding == "hamming":
            return (agreement(scores, code) - code.shape[1]) / 2

        def distance(side: int) -> Array:
            sides = jnp.full_like(scores, side)
            losses = jax.vmap(jax.vmap(self.loss))(scores, sides)
            return losses @ (code == side).T.astype(scores.dtype)

        return -(distance(-1) + distance(0) + distance(1))
