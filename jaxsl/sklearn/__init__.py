"""Any jaxsl model as a scikit-learn estimator."""

from jaxsl.core.extras import needing

with needing("jaxsl.sklearn", "scikit-learn 1.6 or later", '"jaxsl[sklearn]"'):
    from sklearn.utils import Tags as _  # noqa: F401

from jaxsl.sklearn.estimators import Classifier, Regressor

__all__ = ["Classifier", "Regressor"]
