"""The speed of --python beside the worker's own process: `python interpreter.py [NAME]...`. Needs Meta-World."""

import sys

from contestants import steady_rate
from measure import HERE, ratios, run_script, spread

import rollcast

# Each factory's episodes and slots, for ten to twenty seconds.
WORK = {"states": (128, 4), "free_images": (128, 4), "rendered_images": (12, 1)}
PLACES, ROUNDS = ("here", "there"), 3


def measure(factory, where):
    episodes, slots = WORK[factory]
    options = {"episodes": episodes, "envs_per_worker": slots, "python": sys.executable if where == "there" else None}
    summary = rollcast.run(f"{HERE}/metaworld_envs.py:{factory}", best=0, **options)
    return steady_rate(rollcast.open(summary.folder).rows())


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print("RESULT", measure(*sys.argv[2:]))
    else:
        for name in sys.argv[1:] or WORK:
            rounds = [
                [run_script("interpreter.py", "--measure", name, where) for where in PLACES] for _ in range(ROUNDS)
            ]
            here, there = zip(*rounds, strict=True)
            print(f"{name}: --python has {spread(ratios(there, here))} of {spread(here, 0)} steps/s", flush=True)
