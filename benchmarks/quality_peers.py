"""The peers' default fits, as mixtures that one scoring function can compare."""

import tempfile
from pathlib import Path

import numpy as np
from quality_sets import run_r
from sklearn import mixture

import mmcore

MCLUST_MODELS = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}


def fit_sklearn(X, n_components, covariance_type, n_init=1):
    settings = {"covariance_type": covariance_type, "n_init": n_init, "random_state": 0}
    return mixture.GaussianMixture(n_components, **settings).fit(X)


def fit_mclust(tables, n_components, covariance_type):
    """Return mclust's fit of the same model to each table, or None where it finds none."""
    d = tables[0].shape[1]
    name = MCLUST_MODELS[covariance_type] if d > 1 else "E" if covariance_type == "tied" else "V"
    with tempfile.TemporaryDirectory() as directory:
        for index, X in enumerate(tables):
            np.savetxt(Path(directory) / f"{index:02}", X)
        output = run_r(
            f"for (path in list.files('{directory}', full.names=TRUE)) {{ set.seed(0); "
            f"p <- Mclust(read.table(path), {n_components}, '{name}', verbose=FALSE)$parameters; "
            f"v <- p$variance${'sigma' if d > 1 else 'sigmasq'}; "
            "cat(sprintf('%.17g', c(p$pro, p$mean, v)), fill=1e9); cat(';') }"
        )
    return [_parse_mclust(line, n_components, d) for line in output.split(";")[:-1]]


def _parse_mclust(line, k, d):
    if not line.strip():
        return None
    weights, means, covariances = np.split(np.array(line.split(), float), [k, k + k * d])
    covariances = np.broadcast_to(covariances.reshape(-1, d, d), (k, d, d))
    return mmcore.GaussianMixture.from_parameters(weights, means.reshape(k, d), covariances)
