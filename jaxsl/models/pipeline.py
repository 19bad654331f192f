"""Transforms, and then any model."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns, Dataset, add_offset
from jaxsl.core.model import Model, Solution, require_model
from jaxsl.core.pytree import along
from jaxsl.core.status import Info, Status, first_status
from jaxsl.features.base import Transform
from jaxsl.features.formula import Formula
from jaxsl.features.impute import Impute
from jaxsl.features.latent import Latent
from jaxsl.linalg.arrowhead import Grouping
from jaxsl.linalg.coded import CodedColumns, Factor, is_worth_coding
from jaxsl.models.linear import Linear
from jaxsl.models.on_features import OnFeatures, OuterParams
from jaxsl.models.variances import RandomEffects, Variances
from jaxsl.runtime.precision import nan_unless


class PipelineParams(OuterParams):
    """What each transform of a `Pipeline` learned, and the parameters of its model.

    The attributes of `model`, such as `coef`, `intercept` or `cutpoints`, can be read from here
    too.

    Attributes:
        transforms: a tuple with what each transform learned, in order.
        model: the parameters of the model, on the last transform's columns.
        effects: for each factor that a formula absorbs, by name, one effect for each level, of
            weighted mean zero. None if nothing is absorbed.
        n_set_aside: how many of those levels have no finite effect, as with no events. None if
            nothing is absorbed.

    Examples:
        >>> import jaxsl as sl
        >>> model = sl.Pipeline([sl.features.Polynomial(2)], sl.LinearRegression())
        >>> params = sl.fit(model, [[-1], [0], [1], [2]], [1, 0, 3, 10]).params
        >>> print(*(f"{coef:.1f}" for coef in params.coef))
        1.0 2.0
    """

    transforms: tuple[Any, ...]
    model: Any = along()
    effects: dict[str, Array] | None = None
    n_set_aside: Array | None = None
    _variances: Variances | None = None

    @property
    def random(self) -> dict[str, RandomEffects]:
        """For each grouping in a formula's `(... | group)` terms, by name, its `RandomEffects`."""
        return {} if self._variances is None else self._variances.groupings


class Pipeline(OnFeatures):
    """Fit a model to the columns that a sequence of transforms makes of X.

    Each transform learns from the training rows and their weights, and is applied in the same way
    to new rows. A pipeline is a model itself, so in cross-validation the transforms learn from the
    training part of each fold alone. `sl.transform` gives the columns that the model sees.

    `sl.fit` gives a `PipelineParams` in `params`: what the `transforms` learned, and the `model`'s
    parameters, whose `coef` and `intercept` can be read from `params` too.

    Args:
        transforms: a list of transforms from `jaxsl.features`, which are applied in turn. An
            `Impute` and a `Formula` must be the first, and are applied in that order.
        model: any model, which is fitted to the last transform's columns.

    Examples:
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> model = sl.Pipeline([sl.features.Polynomial(2)], sl.LinearRegression())
        >>> result = sl.fit(model, [[0], [1], [2], [3]], [1, 6, 17, 34])
        >>> print(np.array(result.params.coef).round(2))
        [2. 3.]
        >>> print(f"{sl.predict(result, [[4]])[0]:.1f}")
        57.0
    """

    transforms: Sequence[Transform]
    model: Model

    def __post_init__(self) -> None:
        given = self.transforms
        transforms = tuple(given) if isinstance(given, Sequence) else (given,)
        if others := [step for step in transforms if not isinstance(step, Transform)]:
            raise TypeError(
                "transforms must be instances from jaxsl.features, such as [Standardize()], not "
                f"{others[0]!r}."
            )
        require_model(self.model)
        if [type(step) for step in transforms[:2]] == [Formula, Impute]:
            transforms = (transforms[1], transforms[0], *transforms[2:])
        vars(self)["transforms"] = transforms
        if self.model.imputer or any(isinstance(step, Impute) for step in transforms[1:]):
            raise TypeError("No other step can take gaps, so Impute must be the first.")
        later = transforms[1 + bool(self.imputer) :]
        if self.model.formula or any(isinstance(step, Formula) for step in later):
            raise TypeError("A Formula reads the data frame itself, so it must be the first step.")
        if self.is_mixed:
            is_linear = type(self.model).fit is Linear.fit or self.model.orders_classes
            if (
                not is_linear
                or isinstance(self.model, OnFeatures)
                or transforms[-1] is not self.formula
            ):
                raise TypeError(
                    "Smooths and random effects need a Linear or an ordinal model straight after "
                    "the formula. For any other, use spline() and plain factors."
                )
        if self.absorbs:
            from jaxsl.models.absorbed import require_absorbing  # It imports the solvers.

            require_absorbing(self.model)
        elif self.formula and not self.formula.has_intercept:
            if not hasattr(self.model, "fit_intercept"):
                name = type(self.model).__name__
                raise TypeError(f"{name} has no intercept for the formula to remove.")
            vars(self)["model"] = self.model.replace(fit_intercept=False)

    is_pipeline: ClassVar[bool] = True

    @property
    def formula(self) -> Formula | None:
        return next((step for step in self.transforms[:2] if isinstance(step, Formula)), None)

    @property
    def imputer(self) -> Impute | None:
        return next((step for step in self.transforms[:1] if isinstance(step, Impute)), None)

    @property
    def absorbs(self) -> bool:
        return self.formula is not None and self.formula.absorbs

    @property
    def is_mixed(self) -> bool:
        return self.formula is not None and self.formula.estimates_variances

    @property
    def estimates_variances(self) -> bool:
        return self.is_mixed or self.model.estimates_variances

    @property
    def penalises_levels(self) -> bool:
        return self.model.penalises_levels and not any(
            hasattr(s, "function") for s in self.transforms
        )

    def explain_invalid(self, state: Any, info: Info, classes: list[Any] | None) -> str | None:
        if self.is_mixed:
            return (
                "Some random effect's variance cannot be estimated. Its factor needs two levels or "
                "more, and in least squares more rows than it has effects."
            )
        if not self.absorbs:
            return super().explain_invalid(state, info, classes)
        from jaxsl.models.absorbed import LEAST_TRIALS

        return (
            f"The absorbed factors have under {LEAST_TRIALS} informative rows for each effect, so "
            "a binary model's slopes would be far too large (the incidental parameters problem). "
            "Absorb coarser groups, or fit LinearRegression, which has no such bias."
        )

    def check_rows(self, X: Any, required: np.ndarray) -> None:
        if self.formula:
            self.formula.check_rows(X, required)

    def padded_rows(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        width: int | None = n_columns
        for step in self.transforms:
            width = width and step.padded_width(n_rows, width)
        return self.model.padded_rows(n_rows, width, cost) if width else None

    @property
    def pads_queries(self) -> bool:
        return self.model.pads_queries and all(step.pads_queries for step in self.transforms)

    def init_params(self, data: Dataset, key: Array | None) -> PipelineParams:
        if self.is_mixed:
            shapes = jax.eval_shape(lambda: self.fit(data, None, key).params)
            return jax.tree.map(jnp.zeros_like, shapes).replace(transforms=self.learn(data, key)[0])
        learned, key = self.learn(data, key)
        params = PipelineParams(learned, self.model.init_params(self.features(learned, data), key))
        if not self.absorbs:
            return params
        factors = self.absorbed(data.X).items()
        effects = {name: jnp.zeros(factor.width, data.X.dtype) for name, factor in factors}
        return params.replace(effects=effects, n_set_aside=jnp.int32(0))

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        learned, key = self.learn(data, key)
        features = self.features(learned, data)
        absorption: Any = ()
        if factors := self.absorbed(data.X):
            from jaxsl.models.absorbed import fit_absorbed

            solution, effects, n_set_aside = fit_absorbed(self.model, features, [*factors.values()])  # type: ignore[arg-type]
            absorption = dict(zip(factors, effects, strict=True)), n_set_aside
        elif self.is_mixed:
            from jaxsl.models.mixed import fit_mixed

            to_user = self.formula.to_user(learned[-1], data.X)  # type: ignore[union-attr]
            solution, variances = fit_mixed(
                self.model, features, self.latent(learned, data), to_user
            )
            absorption = None, None, variances
        else:
            start = init.model if isinstance(init, PipelineParams) else init
            solution = self.model.fit(features, start, key)
        params, info, state = solution
        params, state = nan_unless(features.valid, (params, state))
        status = first_status((~features.valid, Status.NONFINITE), otherwise=info.status)
        params = PipelineParams(learned, params, *absorption)
        return Solution(params, info.replace(status=status), state)

    def apply(self, params: PipelineParams, X: Columns) -> Array:
        scores = self.model.apply(params.model, self.transform(params.transforms, X))
        return self._with_known_parts(scores, params, X)

    def apply_fitted(self, params: PipelineParams, state: Any, X: Columns) -> Array:
        scores = self.model.apply_fitted(params.model, state, self.transform(params.transforms, X))
        return self._with_known_parts(scores, params, X)

    def objective(self, params: PipelineParams, data: Dataset) -> Array:
        if self.is_mixed:
            raise TypeError(
                "Smooths and random effects are fitted by the marginal likelihood, which has no "
                "coefficients in it. Its value is in result.info.objective."
            )
        features = self.features_and_effects(params, data)
        return nan_unless(features.valid, self.model.objective(params.model, features))

    def absorbed(self, X: Columns) -> dict[str, Factor]:
        return self.formula.absorbed(X) if self.formula else {}

    def latent(self, learned: tuple[Any, ...], data: Dataset) -> Latent:
        """The formula's smooths, and its random effects on the training rows."""
        X = self._imputed(learned, self._usable(data, is_first=True))
        return self.formula.latent(learned[-1], X)  # type: ignore[union-attr]

    def groupings(self, learned: tuple[Any, ...], X: Columns) -> dict[str, Grouping]:
        return self.formula.groupings(learned[-1], self._imputed(learned, X))  # type: ignore[union-attr]

    def effects_on(self, params: PipelineParams, X: Columns) -> Array | None:
        """What the absorbed factors add to each row's score."""
        if params.effects is None:
            return None
        factors = self.absorbed(X).items()
        return sum(factor.times(params.effects[name][:, None])[:, 0] for name, factor in factors)  # type: ignore[return-value]

    def transform(self, learned: tuple[Any, ...], X: Columns) -> Columns:
        for step, memory in zip(self.transforms, learned, strict=True):
            X = self._applied(step, memory, X)
        self.model.arrange(X.values)
        return X

    def features(self, learned: tuple[Any, ...], data: Dataset) -> Dataset:
        """The training rows as the model sees them; not valid if a live row overflows."""
        rows = self._usable(data, is_first=True)
        X = self.transform(learned, rows)
        if isinstance(X, CodedColumns):
            finite = jnp.isfinite(X.values @ jnp.full(X.shape[1], 0.25 / X.shape[1], X.dtype))
        else:
            finite = jnp.isfinite(X.dense()).all(axis=1)
        if (offset := self._offset_on(learned, rows)) is not None:
            finite &= jnp.isfinite(offset).reshape(len(offset), -1).all(axis=1)
            parts = sorted(
                (part for part in (offset, data.offset) if part is not None), key=jnp.ndim
            )
            data = data.replace(offset=add_offset(parts[-1], parts[0]) if parts[1:] else offset)
        terms = data.terms
        for step in self.transforms:
            terms = terms and step.terms(terms)
        return data.replace(
            X=X, terms=terms, valid=data.valid & jnp.all(finite | (data.row_weights == 0))
        )

    def features_and_effects(self, params: PipelineParams, data: Dataset) -> Dataset:
        """`features`, with the effects of any absorbed factors in the offset."""
        features = self.features(params.transforms, data)
        if (effects := self.effects_on(params, data.X.finite())) is None:
            return features
        return features.replace(offset=add_offset(effects, features.offset))

    def learn(self, data: Dataset, key: Array | None) -> tuple[tuple[Any, ...], Array | None]:
        """What each transform learns, and the key that is left for the model."""
        count = len(self.transforms) + 1
        *keys, model_key = [None] * count if key is None else jax.random.split(key, count)
        learned: list[Any] = []
        for step, step_key in zip(self.transforms, keys, strict=True):
            X = self._usable(data, is_first=not learned)
            counts = (data.counts,) if step is self.formula and data.has_precisions else ()
            learned.append(step.learn(X, data.row_weights, step_key, *counts))
            data = data.replace(X=self._applied(step, learned[-1], X))
        return tuple(learned), model_key

    def _imputed(self, learned: tuple[Any, ...], X: Columns) -> Columns:
        return self.imputer.apply(learned[0], X) if self.imputer else X

    def _offset_on(self, learned: tuple[Any, ...], X: Columns) -> Array | None:
        offset = self.formula.offset(self._imputed(learned, X)) if self.formula else None
        return None if offset is None else self.model.arrange_offset(offset)

    def _with_known_parts(self, scores: Array, params: PipelineParams, X: Columns) -> Array:
        scores = add_offset(scores, self._offset_on(params.transforms, X))
        if params.random:
            groupings = self.groupings(params.transforms, X)
            parts = (groupings[name].times(own._effects) for name, own in params.random.items())
            scores = add_offset(scores, self.model.arrange_offset(sum(parts)))
        return add_offset(scores, self.effects_on(params, X))

    def _usable(self, data: Dataset, is_first: bool) -> Columns:
        X = data.mask_deleted_rows()
        if is_first and self.formula and data.weight is not None:
            return self.formula.without_undefined(X, data.weight)  # type: ignore[arg-type]
        return X

    def _applied(self, step: Transform, learned: Any, X: Columns) -> Columns:
        """Factors stay codes if they are large and go straight to a linear model."""
        X = step.apply(learned, X)
        if not isinstance(X, CodedColumns) or (step is self.imputer and self.formula):
            return X
        can_stay = step is self.transforms[-1] and self.model.takes_sparse and not self.absorbs
        can_stay = can_stay and X.averages is None and not self.estimates_variances
        n_indicators = X.shape[1] - X.values.filled.shape[1]
        return X if can_stay and is_worth_coding(X.shape[0], n_indicators) else X.written_out()
