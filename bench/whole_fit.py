"""One library's whole job, as a user's script would do it. `core` runs this in fresh processes."""

import sys
import time

import numpy as np

from bench.harness import NEIGHBORS, gpboost_model, peak_gibibytes, report, since_launch

library, path = sys.argv[1:]
X, y, X_new, f_new = np.load(path).values()

if library != "gpboost":
    import jaxgp as jg

    fit = jg.fit(X, y, solver=jg.Vecchia(NEIGHBORS) if library == "pointwise" else None)
    assert fit.converged
else:
    model = gpboost_model(X)
    model.fit(y, X=np.ones((len(y), 1)))
fitted, memory, began = since_launch(), peak_gibibytes(), time.perf_counter()

if library != "gpboost":
    prediction = fit.predict(X_new)
    mean, variance = prediction.mean, prediction.variance
else:
    ones = np.ones((len(X_new), 1))
    result = model.predict(
        gp_coords_pred=X_new, X_pred=ones, predict_var=True, predict_response=False
    )
    mean, variance = result["mu"], result["var"]

report(
    fit=fitted,
    predict=time.perf_counter() - began,
    memory=memory,
    rmse=np.sqrt(np.mean((mean - f_new) ** 2)),
    coverage=np.mean(np.abs(mean - f_new) < 1.96 * np.sqrt(variance)),
)
