"""Watches one actor from a process of its own: it ends an actor that is frozen, and then all that the actor started.

A simulator's child holds the actor's sockets open, so Ray would not see the actor's death while that child lives.
This file is run as a script, and imports nothing of Rollcast's until the actor has ended.
"""

import contextlib
import os
import subprocess
import sys
import time

import psutil

ACTOR_VARIABLE = "ROLLCAST_ACTOR"  # marks the programs that an actor starts
POLL_SECONDS, GRACE_SECONDS = 0.2, 1
FETCHING_SECONDS = 60  # that the caller has to fetch a dead actor's last output, while the node's Ray runs


def start(name: str, frozen_seconds: float) -> None:
    """Called in the actor, before the user's code. With `frozen_seconds` 0, a frozen actor is left alone."""
    if os.name != "posix":
        return
    if os.getpgrp() != os.getpid():
        os.setpgrp()
    command = [sys.executable, "-P", __file__, str(os.getpid()), name, str(frozen_seconds)]
    # Through a shell that ends at once, since Ray ends an actor's direct children with it.
    subprocess.run(["/bin/sh", "-c", '"$@" &', "-", *command], start_new_session=True, cwd="/", check=True)
    os.environ[ACTOR_VARIABLE] = name


def _wait_for_end(actor: psutil.Process, frozen_seconds: float) -> None:
    stopped_polls = 0  # counted and not timed, so that suspending the whole job ends nothing
    with contextlib.suppress(psutil.NoSuchProcess):
        while actor.is_running() and (status := actor.status()) != psutil.STATUS_ZOMBIE:
            stopped_polls = stopped_polls + 1 if status == psutil.STATUS_STOPPED else 0
            if frozen_seconds and stopped_polls * POLL_SECONDS > frozen_seconds:
                if not _is_job_suspended(actor):
                    print(f"The actor has been frozen for {frozen_seconds:g} s, so it is ended.", flush=True)
                    actor.kill()
                stopped_polls = 0
            time.sleep(POLL_SECONDS)


def _is_job_suspended(actor: psutil.Process) -> bool:
    """As after Ctrl-Z, which stops Ray too."""
    parent = actor.parent()
    return parent is not None and parent.status() == psutil.STATUS_STOPPED


def _is_actors_child(process: psutil.Process, actor_pid: int, name: str) -> bool:
    """Most are in its process group. Of the others, a program has the variable, and a fork has the actor's output."""
    with contextlib.suppress(psutil.Error, OSError):
        return process.pid not in (os.getpid(), actor_pid) and (
            os.getpgid(process.pid) == actor_pid
            or process.environ().get(ACTOR_VARIABLE) == name
            or (sys.platform == "linux" and os.path.samestat(os.stat(f"/proc/{process.pid}/fd/1"), os.fstat(1)))
        )
    return False


def _end_children(actor_pid: int, name: str) -> None:
    for end in (psutil.Process.terminate, psutil.Process.kill):
        children = [process for process in psutil.process_iter() if _is_actors_child(process, actor_pid, name)]
        if not children:
            return
        for child in children:
            with contextlib.suppress(psutil.Error):
                end(child)
        psutil.wait_procs(children, GRACE_SECONDS)


def _remove_files(name: str, ray_process: psutil.Process | None) -> None:
    """Where the caller was killed or the head was lost, no other process is left to do it."""
    from rollcast.runtime import output, shipping

    shipping.remove_unused()
    deadline = time.monotonic() + FETCHING_SECONDS
    while output.output_file(name).exists() and time.monotonic() < deadline and _is_running(ray_process):
        time.sleep(POLL_SECONDS)
        shipping.remove_unused()  # a killed actor holds its lock until the last of its threads has ended
    output.remove_files(name)


def _is_running(process: psutil.Process | None) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


if __name__ == "__main__":
    ray_process = None
    with contextlib.suppress(psutil.NoSuchProcess):
        ray_process = (watched := psutil.Process(int(sys.argv[1]))).parent()
        _wait_for_end(watched, float(sys.argv[3]))
    _end_children(int(sys.argv[1]), sys.argv[2])
    _remove_files(sys.argv[2], ray_process)
