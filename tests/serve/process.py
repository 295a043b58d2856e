"""A real server process on a free loopback port."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from llamaprefix.testing import tiny_model
from tests.support import WAIT, until

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, process, log, stack):
        self.process, self._log, self._stack = process, log, stack
        until(lambda: "Serving" in self.log or process.poll() is not None, 3 * WAIT)
        assert "Serving" in self.log, self.log
        self.url = re.search(r"(http://\S+)/v1", self.log)[1]
        self.port = int(self.url.rpartition(":")[2])

    @property
    def log(self):
        return self._log.read_text()

    def client(self, key="none"):
        client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=WAIT)
        return self._stack.enter_context(client)

    def send(self, path, body=None, key=None, headers=()):
        """The status and the reply. A body that is a dict is sent as JSON."""
        headers = {"Content-Type": "application/json", **dict(headers)}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            reply = _OPENER.open(urllib.request.Request(self.url + path, data, headers), None, WAIT)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            is_json = reply.headers["Content-Type"] == "application/json"
            return reply.status, json.load(reply) if is_json else reply.read().decode()

    def samples(self, key=None):
        status, page = self.send("/metrics", key=key)
        assert status == 200
        return [s for family in text_string_to_metric_families(page) for s in family.samples]

    def metric(self, name, key=None, **labels):
        wanted = (s for s in self.samples(key) if s.name == f"llamaprefix_{name}")
        return sum(s.value for s in wanted if labels.items() <= s.labels.items())

    def settled(self, name, key=None):
        """The metric, once it has stood still for a while."""
        last = None
        while (value := self.metric(name, key)) != last:
            last = value
            time.sleep(0.5)
        return value


@contextlib.contextmanager
def serving(*options, model=None):
    command = [sys.executable, "-m", "llamaprefix", "serve", model or tiny_model(), "--port", "0"]
    with contextlib.ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
        output = stack.enter_context(log.open("w"))
        command = list(map(str, [*command, "--n-threads", "1", *options]))
        process = stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
        try:
            yield Server(process, log, stack)
        finally:
            process.terminate()
            try:
                process.wait(WAIT)
            finally:
                process.kill()
