"""Deploying to a Ray that is already running. It is a local one, on loopback."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import yaml

from llamaprefix import ConfigError
from llamaprefix.testing import tiny_model
from tests.serve.process import serving
from tests.support import EOS, WAIT, optional, until, user

pytestmark = pytest.mark.xdist_group("ray")

CLUSTER = """
import sys, ray
from llamaprefix.serve.ray import cluster

with cluster.local_or_joined(None, 16):
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def address(monkeypatch):
    optional("ray")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # its clients keep to loopback too
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address
        head.communicate(timeout=2 * WAIT)


def cached(client, content, max_tokens=2):
    *_, last = client.chat.completions.create(
        model="any",
        messages=[user(content)],
        max_tokens=max_tokens,
        logit_bias={str(EOS): -100},
        stream=True,
        stream_options={"include_usage": True},
    )
    return last.usage.prompt_tokens_details.cached_tokens


@pytest.mark.sweep
def test_the_server_joins_it(address):
    with serving("--replicas", 2, "--ray-address", address) as server:
        assert [cached(server.client(), "a" * 100) for _ in range(2)] == [0, 118]
        assert server.send("/cache/picture")[1].count("Replica ") == 2


@pytest.mark.sweep
def test_serve_run_deploys_the_example_config_and_it_scales(address, request, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = yaml.safe_load((request.config.rootpath / "examples" / "replicas.yaml").read_text())
    config["http_options"] = {"host": "127.0.0.1", "port": port}
    (application,) = config["applications"]
    application["runtime_env"] = {"env_vars": {"LLAMAPREFIX_API_KEYS": "red"}}
    small = {"model": str(tiny_model()), "llama": {}, "cache": {}, "gpus_per_replica": 0}
    application["args"] |= small | {"replicas": 1}
    eager = {"target_ongoing_requests": 1, "upscale_delay_s": 0, "look_back_period_s": 2}
    scaling = eager | {"max_replicas": 2, "metrics_interval_s": 0.5}
    application["deployments"] = [{"name": "Replica", "autoscaling_config": scaling}]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", "config.yaml"]
    subprocess.run([*command, "--address", address], cwd=tmp_path, check=True, timeout=4 * WAIT)

    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="red") as client:

        def replicas():
            try:
                return max(1, client.get("../cache/picture", cast_to=str).count("Replica "))
            except openai.APIError:
                return 0

        until(replicas, 4 * WAIT)
        assert [cached(client, "a" * 100) for _ in range(2)] == [0, 118]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="blue").models.list()

        def has_grown_under_load():
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda content: cached(client, content, 200), "abcd"))
            return replicas() == 2

        until(has_grown_under_load, 4 * WAIT)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own, as it is imported
def test_the_builder_wants_keys_or_leave_to_go_without(monkeypatch):
    optional("ray")
    from llamaprefix.serve.ray import build_app

    monkeypatch.delenv("LLAMAPREFIX_API_KEYS", raising=False)
    with pytest.raises(ConfigError, match="allow_keyless"):
        build_app({"model": str(tiny_model())})
