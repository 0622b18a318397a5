"""Writes a suite's fingerprints beside its file: python -m rollcast.tools.suite_starts suite:NAME [PYTHON]"""

import json
import sys
from pathlib import Path

from rollcast.actors.probes.start import measure_start
from rollcast.envs.external.process import interpreters_kept
from rollcast.errors import InputError, RollcastError
from rollcast.options.settings import Settings
from rollcast.plan.suite_files import find_suite


def write_starts(name: str, python: str | None = None) -> Path:
    if not (suite := find_suite(name)):
        raise InputError(f"Name the suite as suite:{name}.")
    with interpreters_kept(), suite.advising():
        specs = suite.start_specs(Settings.from_keywords({"python": python}))
        lines = [f"{json.dumps(spec.group.case)}: {json.dumps(measure_start(spec))}" for spec in specs]
    suite.starts_path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return suite.starts_path


if __name__ == "__main__":
    try:
        print(write_starts(*sys.argv[1:]) if len(sys.argv) in (2, 3) else __doc__)
    except (RollcastError, OSError) as error:
        sys.exit(str(error))
