"""Seconds from launching a program to its first recorded CartPole episode, beside a bare Ray with one actor."""

import subprocess
import sys
import time

from measure import run_script, spread

BARE_RAY = """
import time, ray
ray.init("local", include_dashboard=False, resources={"TPU": 0})
@ray.remote
class Actor:
    def ping(self): pass
ray.get(Actor.remote().ping.remote())
print(time.time())
"""


def seconds_until_first(kind):
    began = time.time()
    if kind == "ray":
        return float(subprocess.check_output([sys.executable, "-c", BARE_RAY]).split()[-1]) - began
    workers = ["--workers", "0"] * (kind == "local")
    subprocess.run([sys.executable, "-m", "rollcast", "run", "CartPole-v1", "--out", "run", *workers], check=True)
    import rollcast

    return min(row["time"] for row in rollcast.open("run").rows()) - began


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print("RESULT", seconds_until_first(sys.argv[1]))
    else:
        rounds = [[run_script("startup.py", kind) for kind in ("local", "ray", "embedded")] for _ in range(3)]
        local, bare, embedded = zip(*rounds, strict=True)
        print(f"First episode with --workers 0: {spread(local)} s")
        print(
            f"First episode on the embedded Ray: {spread(embedded)} s; a bare ray.init and one actor: {spread(bare)} s"
        )
