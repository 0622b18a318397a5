"""A real SLURM on this machine. Its controller and its nodes are hosts in namespaces, with no route out. Needs root."""

import socket
import subprocess
import sys
from pathlib import Path

import psutil
from namespace_cluster import Host, Network
from processes import wait_until

CONFIGURATION = """ClusterName=test
SlurmctldHost={name}(10.77.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
AuthInfo=cred_expire=5
KillWait=20
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=n1 NodeAddr=10.77.0.2 CPUs=2
NodeName=n2 NodeAddr=10.77.0.3 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm(Network):
    def __enter__(self):
        super().__enter__()
        configuration = self.folder / "slurm.conf"
        configuration.write_text(CONFIGURATION.format(name=socket.gethostname().partition(".")[0], folder=self.folder))
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # it uses none, and must not look for any
        path = f"{Path(sys.executable).parent}:/usr/sbin:{self.variables['PATH']}"
        self.variables |= {"SLURM_CONF": str(configuration), "PATH": path}
        del self.variables["RAY_AUTH_TOKEN"]
        try:
            self.nodes |= {number: Host(self, number) for number in range(3)}
            with (self.folder / "log").open("w") as log:
                self.nodes[0].start("slurmctld", "-D", stdout=log, stderr=log)
                for number in (1, 2):
                    self.nodes[number].start("slurmd", "-D", "-N", f"n{number}", stdout=log, stderr=log)
            wait_until(lambda: self.ask("sinfo", "--noheader", "--format=%t %D") == "idle 2")
        except BaseException:
            self.__exit__()
            raise
        return self

    def ask(self, *command, **keywords):
        """A command's output, on the controller's host."""
        return (
            self.nodes[0]
            .start(*command, folder=Path.cwd(), stdout=subprocess.PIPE, **keywords)
            .communicate()[0]
            .strip()
        )

    def submit(self, *words, **keywords):
        return self.ask("sbatch", "--parsable", *words, **keywords)

    def wait_for_end(self, job):
        wait_until(lambda: not self.ask("squeue", "--noheader", f"--jobs={job}"), 200)

    def commands(self):
        """Of all that runs on the nodes, apart from SLURM and what keeps the hosts up."""
        processes = (
            each
            for number in (1, 2)
            for each in psutil.process_iter(["cmdline", "status"])
            if self.nodes[number].holds(each)
        )
        lines = (" ".join(each.info["cmdline"] or ()) for each in processes)
        return [
            line
            for line in lines
            if line and not line.startswith(("slurm", "sh -c echo;", "cat", "nsenter", "unshare"))
        ]
