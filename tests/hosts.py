"""Two hosts, each with a replica and a directory of its own. scripts/two-hosts runs this.

This process is on the head. The worker is a child in namespaces of its own, joined by a veth pair.
"""

import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.serve import process
from tests.serve.process import serving
from tests.support import EOS, is_on_disk, system, until, user, words

HEAD, WORKER = "10.77.0.1", "10.77.0.2"
RAY = Path(sys.executable).with_name("ray")
USERS, TURNS, AT_ONCE = 24, 5, 4
RAM, DISK, CELLS = 4 * 10**6, 13 * 10**6, 2048  # of one host; the chats take about 22 MB
PATIENCE = 240


def run(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


class Worker:
    """It sees its own disk at the path where the head sees the head's."""

    def __init__(self, root):
        self.disk, self._root = root / "worker", root
        self.disk.mkdir()

    def boot(self):
        apart = ["--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._host = subprocess.Popen(["unshare", *apart, "sleep", "infinity"])
        until(psutil.Process(self._host.pid).children)
        pid = psutil.Process(self._host.pid).children()[0].pid
        inside = ["nsenter", "--target", pid, "--net", "--mount", "--pid", f"--wd={Path.cwd()}"]
        self._link = f"link{pid}"
        run("ip", "link", "add", self._link, "type", "veth", "peer", "name", "eth0", "netns", pid)
        run("ip", "link", "set", self._link, "master", "bridge0", "up")
        run(*inside, "ip", "address", "add", f"{WORKER}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            run(*inside, "ip", "link", "set", device, "up")
        run(*inside, "mount", "--bind", self.disk, self._root / "kv")
        run("ip", "neighbour", "flush", "all")
        run(*inside, *ray_start(WORKER), "--address", f"{HEAD}:6379")

    def cut_link(self):
        run("ip", "link", "set", self._link, "down")

    def kill(self):
        self._host.kill()
        self._host.wait()


def ray_start(address):
    small = ["--num-cpus", 1, "--object-store-memory", 2**27, "--disable-usage-stats"]
    return [RAY, "start", "--node-ip-address", address, *small]


def start_head(root):
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    (root / "kv").mkdir()
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "bridge0", "address", "02:00:00:00:00:01", "type", "bridge")
    run("ip", "address", "add", f"{HEAD}/24", "dev", "bridge0")
    run("ip", "link", "set", "bridge0", "up")
    run("ip", "route", "add", "default", "dev", "bridge0")  # Ray finds its address by the route
    run(*ray_start(HEAD), "--head", "--include-dashboard=false", "--temp-dir", root / "ray")


def sized(hosts, directory):
    budgets = ["--ram", hosts * RAM, "--disk", hosts * DISK, "--pool-tokens", hosts * CELLS]
    return [*budgets, "--n-ctx", CELLS, "--directory", directory, "--no-log-requests"]


def chat(server, messages, salt=""):
    body = {"messages": messages, "max_tokens": 4, "temperature": 0, "cache_salt": salt or None}
    status, reply = server.send("/v1/chat/completions", body | {"logit_bias": {str(EOS): -100}})
    assert status == 200, reply
    return reply


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def hit_rate(server):
    chats, rng, replies = [[system(words(0, 400))] for _ in range(USERS)], random.Random(0), []

    def turn(number):
        messages = chats[number]
        messages.append(user(words(1 + number + 90 * len(messages), 60 if messages[1:] else 400)))
        reply = chat(server, messages)
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        return reply

    with ThreadPoolExecutor(AT_ONCE) as pool:
        for _ in range(TURNS):
            replies += pool.map(turn, rng.sample(range(USERS), USERS))
    return sum(map(cached, replies)) / sum(reply["usage"]["prompt_tokens"] for reply in replies)


def replicas(server):
    return max(1, server.send("/cache/picture")[1].count("Replica "))


def chats_on(server, disk, salt, seeds):
    """Those of some new chats that went to the host with that disk."""
    texts = [words(seed, 300) for seed in seeds]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(lambda text: chat(server, [user(text)], salt), texts))
    server.settled("cache_disk_bytes")
    time.sleep(3)  # for the replicas' reports to reach the router
    there = [text for text in texts if is_on_disk(disk, list(text.encode()))]
    assert 0 < len(there) < len(texts)
    return there


def survives(server, texts, salt, mishap):
    """Send the chats again, just after their host has gone. Returns the longest wait."""
    mishap()
    started = time.monotonic()
    with ThreadPoolExecutor(len(texts)) as pool:
        list(pool.map(lambda text: chat(server, [user(text)], salt), texts))
    return time.monotonic() - started


def main():
    process.WAIT = PATIENCE
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        start_head(root)
        with serving(*sized(2, root / "one")) as server:
            alone = hit_rate(server)
        worker = Worker(root)
        worker.boot()
        options = *sized(1, root / "kv"), "--replicas", 2, "--ray-address", f"{HEAD}:6379"

        with serving(*options) as server:
            shared = hit_rate(server)
            print(f"Hit rate: {shared:.1%} on two hosts, {alone:.1%} on one cache", flush=True)
            assert shared >= alone - 0.02
            texts = chats_on(server, worker.disk, "a", range(30, 38))
            wait = survives(server, texts, "a", worker.kill)
            print(f"Host killed: {len(texts)} of its chats answered in {wait:.0f} s", flush=True)

            worker.boot()
            until(lambda: replicas(server) == 2, PATIENCE)
            secret, *_ = texts = chats_on(server, worker.disk, "secret", range(40, 48))
            kept, *_ = chats_on(server, worker.disk, "kept", range(50, 58))
            wait = survives(server, texts, "secret", worker.cut_link)
            print(f"Link cut: {len(texts)} of its chats answered in {wait:.0f} s", flush=True)
            body = {"messages": [user(secret)], "cache_salt": "secret"}
            until(lambda: server.send("/cache/forget", body)[0] == 200, PATIENCE)
        assert is_on_disk(worker.disk, list(secret.encode())), "the worker wasn't away"

        worker.kill()
        worker.boot()
        with serving(*options) as server:  # a new server, which must know of the deletion
            with ThreadPoolExecutor(8) as pool:
                found = pool.map(lambda _: server.send("/cache/lookup", body)[1], range(16))
                assert max(each["cached_tokens"] for each in found) < 20
            until(lambda: not is_on_disk(worker.disk, list(secret.encode())))
            assert is_on_disk(worker.disk, list(kept.encode()))
            print("A deletion reached the host that was away, and spared its other namespaces")


if __name__ == "__main__":
    main()
