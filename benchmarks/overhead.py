"""Evaluation as a share of a bare loop, on short episodes, batched engines, JAX and several agents."""

import argparse
import statistics

from measure import CORES, REPEATS, ratios, run_script, spread

WORKLOADS = (
    "CartPole-v1,Constant",
    "Acrobot-v1",
    "Hopper-v5",
    "envpool:HalfCheetah-v5",
    "envpool:CartPole-v1",
    "gymnasium.vector:CartPole-v1",
    "gymnax:CartPole-v1",
    "gymnax:Acrobot-v1",
    "mpe2:simple_spread_v4",
    "mpe2:simple_tag_v4",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, metavar="ENV[,POLICY]")
    parser.add_argument("--repeats", type=int, default=REPEATS)
    options = parser.parse_args()
    print("| Thousand steps/s | Its bare loop | In Rollcast | Ratio |\n|---|---|---|---|")
    for workload in options.workloads:
        (name, *policy), rates = workload.split(","), {"limit": [], "evaluation": []}
        for repeat in range(options.repeats):
            for contestant in list(rates)[:: -1 if repeat % 2 else 1]:
                rates[contestant].append(run_script("contestants.py", contestant, name, CORES, *policy))
        medians = " | ".join(f"{statistics.median(each) / 1000:,.1f}" for each in rates.values())
        print(f"| {workload} | {medians} | {spread(ratios(rates['evaluation'], rates['limit']))} |", flush=True)
