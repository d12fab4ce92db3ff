"""Hosts made of Linux namespaces, on a private network that has no route out. Needs root."""

import os
import shlex
import subprocess
import sys
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from optworkers._jit.cache import cache_folder
from tests.engine.harness import ROOT
from tests.services import Process, missing, program

_STAY_UP = "while :; do sleep infinity & wait; done"


class Machine(ExitStack):
    """A set of namespaces, which ends with all its processes on exit."""

    def __init__(self, log, set_up):
        super().__init__()
        if os.geteuid() != 0:
            missing("only root can make namespaces")
        namespaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--mount-proc"]
        script = f"set -e; ip link set lo up; {set_up}; echo booted; {_STAY_UP}"
        command = [program("unshare"), *namespaces, "--fork", "--kill-child", "sh", "-c", script]
        self._boot = self.enter_context(Process(command, log))
        self._boot.wait_until(lambda: "booted" in self._boot.output(), "a machine to boot")
        self.pid = self._boot.popen.children()[0].pid
        self._namespaces = namespaces[:-1]

    @property
    def enter(self):
        assert self._boot.popen.poll() is None, "it has ended, so its process id may be another's"
        return ["nsenter", f"--target={self.pid}", *self._namespaces, "--"]

    def shell(self, script):
        return subprocess.check_output([*self.enter, "sh", "-ec", script], text=True)


class Host(Machine):
    """Its /tmp, which holds its home, is the folder `disk`. It sees no other host's."""

    was_frozen = False

    def __init__(self, network, name, disk):
        self.name, self.address, self.disk = name, network.addresses[name], disk
        self._network = network
        self._logs = (disk.with_name(f"{disk.name}-{number}.log") for number in count())
        names = "".join(f"{address} {host}\n" for host, address in network.addresses.items())
        files = {
            "hosts": f"127.0.0.1 localhost\n{names}",
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "resolv.conf": "",
        }
        (disk / "home").mkdir(parents=True)
        (disk / "packages").mkdir()  # comes first on Python's path
        # Without this file, a Ray head asks cloud metadata services where it is running.
        (disk / "home/ray_bootstrap_config.yaml").write_text("{}")
        steps = [["hostname", name], ["mount", "-t", "tmpfs", "shm", "/dev/shm"]]
        for file, text in files.items():
            (disk / file).write_text(text)
            steps.append(["mount", "--bind", disk / file, f"/etc/{file}"])
        for software in (ROOT, sys.prefix, cache_folder(), Path(program("weed")).parent):
            if Path(software).is_relative_to("/tmp"):
                steps.append(["mount", "--mkdir", "--bind", software, f"{disk}{str(software)[4:]}"])
        steps.append(["mount", "--rbind", disk, "/tmp"])
        super().__init__(next(self._logs), "; ".join(shlex.join(map(str, s)) for s in steps))
        self._link = f"to-{self.pid}"
        hardware = f"02:00:00:00:00:{self.address[-2:]}"  # or its successor would meet stale ARP
        network.shell(f"ip link add {self._link} master switch up type veth peer name eth0")
        with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
            move = f"ip link set eth0 address {hardware} netns /proc/self/fd/0"
            subprocess.run([*network.enter, *move.split()], stdin=namespace, check=True)
        self.shell(f"ip address add {self.address}/24 dev eth0; ip link set eth0 up")

    def start(self, *command):
        """A program in the background, which starts in the host's /tmp."""
        words = [*self.enter, "env", "--chdir=/tmp", *command]
        return self.enter_context(Process(words, next(self._logs), env=self._network.environment))

    def python(self, script, *arguments):
        started = self.start(sys.executable, "-c", script, *arguments)
        assert started.popen.wait(180) == 0, started.output()
        return started.output()

    def cut_off_from(self, *others):
        """Packets are dropped where they arrive, so that their sender learns nothing."""
        for other in others:
            for here, there in ((self, other), (other, self)):
                chain = "chain input { type filter hook input priority 0;"
                here.shell(f"nft 'table ip cut {{ {chain} ip saddr {there.address} drop; }}; }}'")

    def reconnect(self):
        self.shell("nft flush ruleset")

    def freeze(self):
        """Its kernel still accepts connections, but no program answers."""
        self.shell("kill -STOP -1")
        self.was_frozen = True

    def thaw(self):
        self.shell("kill -CONT -1")

    def crash(self):
        """Every program dies, and the kernel closes their connections."""
        self.shell("kill -KILL -1")

    def vanish(self):
        """The link goes first, so that no peer hears a connection close."""
        self._network.shell(f"ip link delete {self._link}")
        self.close()


class Network(Machine):
    def __init__(self, folder, names, environment):
        program("nft")
        super().__init__(folder / "switch.log", "ip link add switch up type bridge")
        self.addresses = {name: f"192.0.2.{10 + at}" for at, name in enumerate(names)}
        self.environment = environment | {
            "HOME": "/tmp/home",
            "LANG": "C.UTF-8",
            "PATH": os.environ["PATH"],
            "PYTHONPATH": f"/tmp/packages:{ROOT}",
            "NUMBA_CACHE_DIR": str(cache_folder()),
        }
        self._disks = (folder / str(number) for number in count())

    def boot(self, name):
        disk = next(self._disks)
        return self.enter_context(Host(self, name, disk.with_name(f"{name}-{disk.name}")))
