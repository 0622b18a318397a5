"""Steps per second: Rollcast beside the limit and the peers. Prints Markdown and draws a chart."""

import argparse
import statistics
import sys
from collections import defaultdict

from measure import CORES, REPEATS, ratios, run_script, spread
from peer_envs import python_for
from peers import PEERS
from workload import ENVS

OURS = {"limit": "The limit", "evaluation": "Rollcast, evaluation", "transitions": "Rollcast, every transition"}


def measure_peer(peer, name, settings):
    """The best rate among the settings, with its setting."""
    python, rates = python_for(peer), []
    for setting in settings if python else ():
        try:
            rates.append((run_script("peers.py", peer, name, CORES, setting, python=python), setting))
        except RuntimeError as error:
            print(error, file=sys.stderr)
    return max(rates, default=None)


def measure_all(repeats, peers):
    rates, chosen = defaultdict(list), {}
    for repeat in range(repeats):
        for name in ENVS:
            for contestant in ("evaluation", "limit", "transitions")[:: -1 if repeat % 2 else 1]:
                rates[contestant, name].append(run_script("contestants.py", contestant, name, CORES))
            for peer in peers:
                if best := measure_peer(peer, name, chosen.get((peer, name), PEERS[peer][1])):
                    rates[peer, name].append(best[0])
                chosen[peer, name] = best[1:] if best else ()
            print(f"repeat {repeat + 1} of {repeats}: {name}", file=sys.stderr)
    return rates


def print_tables(rates, labels):
    print(f"Thousands of steps per second on {CORES} cores: median (lowest to highest).\n")
    print("| |", " | ".join(ENVS), "|\n|---|---|---|---|")
    for key, label in labels.items():
        absent = "failed" if key in OURS or python_for(key) else "does not install"
        cells = (spread([r / 1000 for r in rates[key, name]], 1) if rates[key, name] else absent for name in ENVS)
        print(f"| {label} |", " | ".join(cells), "|")
    print("\n| Ratio, within each repeat |", " | ".join(ENVS), "|\n|---|---|---|---|")
    pairs = [("evaluation", "limit"), ("transitions", "limit"), *(("evaluation", k) for k in labels if k not in OURS)]
    for top, bottom in pairs:
        both = [(rates[top, name], rates[bottom, name]) for name in ENVS]
        cells = (spread(ratios(*pair)) if len(pair[0]) == len(pair[1]) else "" for pair in both)
        print(f"| {top.capitalize()} ÷ {labels[bottom]} |", " | ".join(cells), "|")


def draw(rates, labels, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    colours = ["#444" if key == "limit" else "#d9480f" if key in OURS else "#adb5bd" for key in labels]
    for axes, name in zip(figure.subplots(1, 3, sharey=True), ENVS, strict=True):
        medians = [statistics.median(rates[key, name] or [0]) / 1000 for key in labels]
        axes.bar_label(axes.barh(list(labels.values()), medians, color=colours), fmt="%.1f", padding=2)
        axes.set(title=name, xlabel="thousand steps/s", xlim=(0, max(medians) * 1.2), ylim=(len(labels) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=REPEATS)
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--chart", metavar="FILE")
    options = parser.parse_args()
    all_labels = OURS | {peer: PEERS[peer][0] for peer in options.peers}
    all_rates = measure_all(options.repeats, options.peers)
    print_tables(all_rates, all_labels)
    if options.chart:
        draw(all_rates, all_labels, options.chart)
