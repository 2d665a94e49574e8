"""Time linfer against each installed peer library, check that the results agree, and print ratios and peak memory.

    python benchmarks/run.py [workload ...] [--scale 10] [--no-peers]

Each implementation runs in a separate process, from the data frame and formula to standard errors. The
time is the minimum of several runs after a warm-up. R packages are included if Rscript is on the PATH. adelie
requires older libraries: set ADELIE_PYTHON to the interpreter of an environment that has it and linfer.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
from workloads import WORKLOADS

# Seconds of repeated runs per implementation. A slow one may use three times as much to complete three runs.
TIME_BUDGET_SECONDS = float(os.environ.get("BUDGET", 2.0))
STDERR_TAIL_LENGTH = 600  # characters of a failed process's stderr to show
R_SCRIPT = """
d <- as.data.frame(matrix(readBin("{path}", "double", {size}), {rows}, dimnames = list(NULL, c({names}))))
for (name in c({factors})) d[[name]] <- factor(d[[name]])
if (requireNamespace("fixest", quietly = TRUE)) fixest::setFixest_nthreads(parallel::detectCores())
run <- function() {{ {code} }}
answer <- run(); times <- c()
while (sum(times) < {budget} || (length(times) < 3 && sum(times) < 3 * {budget})) {{
  start <- Sys.time(); run(); times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
}}
cat(sprintf('\\n{{"seconds": %.6f, "answer": [%s]}}', min(times), paste(sprintf("%.12g", answer), collapse = ", ")))
"""


def measure_implementation(name, implementation, row_count):
    """Time one Python implementation in this process and print JSON. Peak memory excludes the input data."""
    workload = WORKLOADS[name]
    run, data = {"linfer": workload.run_linfer, **workload.python_peers}[implementation], workload.make_data(row_count)
    warnings.simplefilter("ignore")
    call = run(data) if workload.has_setup else lambda: run(data)
    answer, times = call(), []
    while sum(times) < TIME_BUDGET_SECONDS or (len(times) < 3 and sum(times) < 3 * TIME_BUDGET_SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    tracemalloc.start()
    if min(times) < TIME_BUDGET_SECONDS:
        call()
    peak_bytes = tracemalloc.get_traced_memory()[1] if min(times) < TIME_BUDGET_SECONDS else np.nan
    print(json.dumps({"seconds": min(times), "answer": np.ravel(answer).tolist(), "megabytes": peak_bytes / 1e6}))


def run_subprocess(command):
    """Run ``command`` and return its JSON output, or None if the library is not installed or the process fails."""
    process = subprocess.run(command, capture_output=True, text=True)
    if "ModuleNotFoundError" in process.stderr or "no package called" in process.stderr:
        return None
    if process.returncode:
        return print(process.stderr[-STDERR_TAIL_LENGTH:], file=sys.stderr)
    return json.loads(process.stdout.splitlines()[-1])


def run_implementations(name, row_count, include_peers):
    """Run each implementation of workload ``name`` in a subprocess, and yield its name and result."""
    workload = WORKLOADS[name]
    for implementation in [
        "linfer",
        *(peer for peer in workload.python_peers if include_peers or peer == "linfer's fit"),
    ]:
        interpreter = os.environ.get(f"{implementation.upper()}_PYTHON", sys.executable)
        yield (
            implementation,
            run_subprocess([interpreter, __file__, name, "--rows", str(row_count), "--only", implementation]),
        )
    if include_peers and workload.r_peers and shutil.which("Rscript"):
        with tempfile.TemporaryDirectory() as directory:
            path, script = Path(directory, "d.bin"), Path(directory, "run.R")
            data = workload.make_data(row_count)
            factors = [column for column in data if data[column].dtype == "category"]
            data.assign(**{column: data[column].cat.codes for column in factors}).to_numpy(float).T.tofile(path)
            template_values = {
                "size": data.size,
                "rows": row_count,
                "names": str(list(data))[1:-1],
                "factors": str(factors)[1:-1],
            }
            for implementation, code in workload.r_peers.items():
                script.write_text(
                    R_SCRIPT.format(path=path.as_posix(), code=code, budget=TIME_BUDGET_SECONDS, **template_values)
                )
                yield implementation, run_subprocess(["Rscript", str(script)])


def compare_workload(name, scale, include_peers):
    """Print the table rows of workload ``name``, and return whether all results agree with linfer's."""
    workload, all_agree = WORKLOADS[name], True
    row_count = int(workload.row_count * scale)
    for implementation, result in run_implementations(name, row_count, include_peers):
        if result is None:
            print(f"{name:26}{implementation:14} not installed, or failed")
            if implementation == "linfer":
                return False
            continue
        memory = f"{result['megabytes']:8.0f}" if "megabytes" in result else " " * 8
        line = f"{name:26}{implementation:14}{row_count:>11,}{result['seconds']:10.4f}{memory}"
        if implementation == "linfer":
            linfer_result = result
        else:
            count = min(len(result["answer"]), len(linfer_result["answer"]))
            is_close = np.allclose(
                result["answer"][:count], linfer_result["answer"][:count], rtol=workload.rtol, atol=0
            )
            ratio, target = result["seconds"] / linfer_result["seconds"], workload.target_ratios.get(implementation)
            line += f"{ratio:8.1f}x" + (
                f"  target {target}x {'met' if ratio >= target else 'MISSED'}" if target else ""
            )
            line += "" if is_close else f"  ANSWERS DIFFER: {result['answer']} and {linfer_result['answer']}"
            all_agree &= bool(is_close)
        print(line, flush=True)
    return all_agree


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="workload", help=", ".join(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1, help="factor by which to multiply each workload's row count")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parser.add_argument("--rows", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        measure_implementation(options.workloads[0], options.only, options.rows)
    else:
        print(f"{'workload':26}{'contender':14}{'rows':>11}{'seconds':>10}{'peak MB':>8}{'ratio':>9}")
        results = [
            compare_workload(name, options.scale, not options.no_peers) for name in options.workloads or WORKLOADS
        ]
        sys.exit(0 if all(results) else "Some answers differ.")
