"""Runs contestants in turn, each in a new process, and reports ratios within the run."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))
UNUSUAL = ("PYTHONDONTWRITEBYTECODE", "LP_NUM_THREADS")
REPEATS = 5  # for the figures that are near each other, and so near the noise


def run_script(script, *arguments, python=sys.executable, **more_variables):
    """The numbers after RESULT in the script's output."""
    with tempfile.TemporaryDirectory() as home:
        # With this file in its home, a peer's stock Ray does not ask cloud metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = os.environ | dict.fromkeys(
            ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC"), "1"
        )
        variables |= {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        variables |= more_variables
        command, log = [python, HERE / script, *map(str, arguments)], Path(home, "log")
        with log.open("w") as file:
            process = subprocess.Popen(
                command, env=variables, cwd=home, stdout=file, stderr=file, start_new_session=True
            )
        try:
            process.wait(3600)
        finally:
            try:
                os.killpg(process.pid, signal.SIGKILL)  # whatever it left would disturb the next
            except ProcessLookupError:
                process.wait()
        output = "\n" + log.read_text()
    if "\nRESULT " not in output:
        raise RuntimeError(f"{script} {arguments} failed:\n{output[-3000:]}")
    numbers = [float(word) for word in output.rpartition("\nRESULT ")[2].splitlines()[0].split()]
    return numbers[0] if len(numbers) == 1 else numbers


def seconds_of(*arguments, home, folder=None, python=sys.executable, **more_variables):
    """How long Python takes with these arguments, from its start to its end, in a user's ordinary environment."""
    variables = {name: value for name, value in os.environ.items() if name not in UNUSUAL}
    variables |= {"XDG_DATA_HOME": str(Path(home, "data")), **more_variables}
    began = time.perf_counter()
    done = subprocess.run([python, *map(str, arguments)], env=variables, cwd=folder or home, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{arguments} failed:\n{done.stderr[-3000:].decode()}")
    return time.perf_counter() - began


@contextlib.contextmanager
def tree_of(commit):
    """A folder with the commit's files. With it as PYTHONPATH, `import rollcast` gives that commit's."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parent)
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        yield Path(folder)


def alternating(first, second, repeats):
    """The first's figures, and the second's."""
    pairs = [(first(), second()) if n % 2 else (second(), first())[::-1] for n in range(repeats)]
    return np.array(pairs).swapaxes(0, 1)


def spread(values, digits=2):
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def ratios(top, bottom):
    return [a / b for a, b in zip(top, bottom, strict=True)]
