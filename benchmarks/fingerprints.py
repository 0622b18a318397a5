"""What the suites' fingerprints find under other versions of MuJoCo, which pip fetches."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import HERE

from rollcast.actors.probes.start import measure_start
from rollcast.envs.external.process import interpreters_kept
from rollcast.errors import RollcastError
from rollcast.options.settings import Settings
from rollcast.plan.suite_files import find_suite

VERSIONS = ("3.2.3", "3.3.0", "3.3.2", "3.3.3", "3.4.0")
SUITES = {"libero-spatial": "libero", "libero-object": "libero", "metaworld-mt10": "metaworld"}


def python_with(version, simulator, folder):
    """The simulator's interpreter, with that MuJoCo before its own."""
    own, python = HERE.parent / f".venv-{simulator}/bin/python", folder / "python"
    subprocess.run([own, "-m", "pip", "install", "-qqq", "--no-deps", "-t", folder, f"mujoco=={version}"], check=True)
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" exec "{own}" "$@"\n')
    python.chmod(0o755)
    return python


def findings(name, python):
    suite = find_suite(f"suite:{name}")
    with interpreters_kept():
        specs = suite.start_specs(Settings.from_keywords({"python": python}))
        found, stored = {spec.group.case: measure_start(spec) for spec in specs}, suite.stored_starts()
    gaps = [[np.abs(np.subtract(found[case][key], stored[case][key])) for case in found] for key in ("state", "images")]
    state, levels = max(gap.max() for gap in gaps[0]), max(gap.sum() / max(1, len(gap)) for gap in gaps[1])
    said = " ".join(suite.compare_starts(found, allow_changes=True)) or "No difference."
    return f"states differ by up to {state:.1g}, and images by {levels:.1f} levels. {said}"


if __name__ == "__main__":
    for version in sys.argv[1:] or VERSIONS:
        for name, simulator in SUITES.items():
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    text = findings(name, python_with(version, simulator, Path(scratch)))
                except RollcastError as error:
                    text = f"it does not run: {str(error).splitlines()[-1]}"
                print(f"{name} on MuJoCo {version}: {text}", flush=True)
