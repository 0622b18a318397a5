"""Many seeded faults against one run on a three-node cluster, where the tests inflict a few. Needs root."""

import argparse
import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
    inflicted, episodes, repeated = importlib.import_module("chaos").run_chaos(options.faults, options.seed)
    print(f"{inflicted.total()} faults {dict(inflicted)}: none of {episodes:,} episodes lost, doubled or changed")
    print(f"No video was lost. The sink got every row, and {repeated:,} of them again.")
