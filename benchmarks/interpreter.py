"""The speed of --python beside the same environment in the worker's own process. Needs Meta-World."""

import sys

from contestants import steady_rate
from measure import HERE, ratios, run_script, spread

import rollcast

# Each factory's episodes and slots, for ten to twenty seconds.
WORK = {"states": (128, 4), "free_images": (128, 4), "rendered_images": (12, 1)}


def measure(factory, where):
    episodes, slots = WORK[factory]
    options = {"episodes": episodes, "envs_per_worker": slots, "python": sys.executable if where == "there" else None}
    summary = rollcast.run(f"{HERE}/metaworld_envs.py:{factory}", best=0, **options)
    return steady_rate(rollcast.open(summary.folder).rows())


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print("RESULT", measure(*sys.argv[1:]))
    else:
        for name in WORK:
            rounds = [[run_script("interpreter.py", name, where) for where in ("here", "there")] for _ in range(3)]
            here, there = zip(*rounds, strict=True)
            print(f"{name}: --python has {spread(ratios(there, here))} of {spread(here, 0)} steps/s", flush=True)
