"""Time fits to Parquet files through Dask, and report the number of passes and the peak memory.

    python benchmarks/partitions.py FOLDER [--rows 100000000]

Missing files are written to the directory FOLDER, at 35 bytes per row. Each fit runs in a separate process, on
Dask's local scheduler. Memory is the peak resident set size of that process.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from workloads import generate_predictors

import linfer as lf
from linfer.objective.losses import HessianType
from linfer.solvers.irls import RowObjective

PARTITION_ROWS, COLUMNS = 1_000_000, ["x0", "x1", "x2", "g0", "g1", "g2", "age", "y"]
CLAIMS_FORMULA, LOGIT_FORMULA = "y ~ x0 + x1 + x2 + g0 + g1 + g2 + s(age, k=10)", "b ~ x0 + x1 + x2 + age"


def write_partition(path, seed):
    """Write one partition of simulated data to the Parquet file ``path``."""
    columns, eta, _ = generate_predictors(PARTITION_ROWS, 3, (6, 20, 50))
    rng = np.random.default_rng(seed)
    age = rng.uniform(18, 90, PARTITION_ROWS)
    mu = np.exp(eta - 1 + 0.4 * np.sin(age / 12))
    pd.DataFrame(
        {**columns, "age": age, "y": rng.poisson(mu), "b": 1.0 * (rng.random(PARTITION_ROWS) < mu / (1 + mu))}
    ).to_parquet(path)


def time_call(call):
    """Return the result of ``call()`` and its duration in seconds."""
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def time_one_pass(fit):
    """Return the seconds taken by one evaluation of the objective and its Hessian over all rows."""
    state = fit._fit.data.solver_state
    return time_call(
        lambda: RowObjective(state.rows, fit._fit.estimate.loss).evaluate(state.coef, HessianType.OBSERVED)
    )[1]


def benchmark_claims(files):
    """Time the Poisson additive model and its summary."""
    lf.poisson(CLAIMS_FORMULA, dd.read_parquet(files[:1])).fit()  # warm-up: loads the compiled kernels
    fit, seconds = time_call(lambda: lf.poisson(CLAIMS_FORMULA, dd.read_parquet(files)).fit())
    pass_count = fit._fit.rows.partitions.pass_count
    return {"seconds": seconds, "passes": pass_count, "summary seconds": time_call(fit.summary)[1]}


def benchmark_reading(files):
    """Time Dask's read of the columns that the claims model uses."""
    data = dd.read_parquet(files, columns=COLUMNS)
    return {
        "seconds": time_call(lambda: dask.compute([dask.delayed(len)(partition) for partition in data.to_delayed()]))[1]
    }


def benchmark_passes(files):
    """Time one pass, and compare it with Dask's read of the same columns plus the same pass in memory."""
    data = dd.read_parquet(files)[COLUMNS]
    read_seconds = min(benchmark_reading(files)["seconds"] for _ in range(3))
    pass_seconds, in_memory_seconds = (
        min(map(time_one_pass, [lf.poisson(CLAIMS_FORMULA, source).fit()] * 3)) for source in (data, data.compute())
    )
    return {
        "pass": pass_seconds,
        "read": read_seconds,
        "in memory": in_memory_seconds,
        "ratio": pass_seconds / (read_seconds + in_memory_seconds),
    }


def benchmark_logistic(files):
    """Time linfer's logistic regression."""
    lf.logit(LOGIT_FORMULA, dd.read_parquet(files[:1])).fit()
    fit, seconds = time_call(lambda: lf.logit(LOGIT_FORMULA, dd.read_parquet(files)).fit())
    return {"seconds": seconds, "x0": fit.params["x0"]}


def benchmark_dask_glm(files, **options):
    """Time dask-glm's logistic regression with ``options``."""
    from dask_glm.estimators import LogisticRegression

    def run():
        data = dd.read_parquet(files)
        table = data[["x0", "x1", "x2", "age", "b"]].to_dask_array(lengths=[PARTITION_ROWS] * len(files))
        return LogisticRegression(**options).fit(table[:, :-1], table[:, -1])

    with dask.config.set({"optimization.tune.active": False}):  # otherwise to_dask_array fails
        model, seconds = time_call(run)
    return {"seconds": seconds, "x0": float(model.coef_[0])}


JOBS = {
    "claims": benchmark_claims,
    "reading": benchmark_reading,
    "passes": benchmark_passes,
    "logistic": benchmark_logistic,
    "dask-glm, Newton": lambda files: benchmark_dask_glm(files, solver="newton"),
    "dask-glm, default": lambda files: benchmark_dask_glm(files, lamduh=0),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--only", choices=JOBS)
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    files = [options.folder / f"{i:04}.parquet" for i in range(options.rows // PARTITION_ROWS)]
    for seed, path in enumerate(files):
        if not path.exists():
            write_partition(path, seed)
    if options.only:
        measurements = JOBS[options.only]([str(path) for path in files]) | {
            "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        }
        print(
            f"{options.only:20}{options.rows:>13,}",
            json.dumps({key: round(value, 4) for key, value in measurements.items()}),
            flush=True,
        )
    else:
        for job, row_count in [
            ("claims", options.rows),
            ("reading", options.rows),
            *((job, options.rows // 10) for job in JOBS),
        ]:
            subprocess.run([sys.executable, __file__, str(options.folder), "--rows", str(row_count), "--only", job])
