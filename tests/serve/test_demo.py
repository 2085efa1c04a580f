"""The first run that the README shows, and the programs in examples/, on the real small model."""

import json
import re
import subprocess
import sys

import pytest

from loramux.config import DEFAULT_MODEL
from loramux.demo import DEMO_ADAPTERS
from tests.api.checks import answers_like
from tests.api.server import wait_for
from tests.serve.cluster import BIN, LORAMUX, ROOT, Cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def demo():
    with Cluster() as cluster:
        cluster.serve()
        yield cluster


def test_the_official_client_gets_four_different_answers(demo):
    printed = demo.run(sys.executable, EXAMPLES / "openai_client.py", "--url", demo.url)
    starts = [printed.index(f"{name}: ") for name in [DEFAULT_MODEL, *sorted(DEMO_ADAPTERS)]]
    answers = [
        printed[a:b].split(": ", 1)[1] for a, b in zip(starts, [*starts[1:], None], strict=True)
    ]
    assert len(set(answers)) == 4
    assert answers[2].startswith("Arr") and answers[1].startswith('{"topic"')


def test_the_request_that_start_up_suggests_works(demo):
    command = next(line for line in demo.log().splitlines() if line.strip().startswith("curl"))
    assert json.loads(demo.run("sh", "-c", command))["adapter_version"]


def test_another_application_uses_the_handle(demo):
    printed = demo.run(sys.executable, EXAMPLES / "serve_application.py", "pirate", "json")
    assert "pirate: Arr" in printed and 'json: {"topic"' in printed


def test_the_manuals_program_for_the_handle_runs_as_it_stands(demo):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/http-api.md").read_text(), re.S)
    assert re.search("^(Arr|Ahoy).*matey", demo.run(sys.executable, "-c", program), re.M)


def test_a_training_loop_teaches_the_served_adapter(demo):
    printed = demo.run(sys.executable, EXAMPLES / "train_while_sampling.py")
    steps = [line for line in printed.splitlines() if line.startswith("step")]
    assert "swordfish" not in steps[0] and "swordfish" in steps[-1]


def test_a_policy_gains_reward_from_an_adapter_on_the_same_server(demo):
    printed = demo.run(sys.executable, EXAMPLES / "train_against_reward.py")
    steps = re.findall(r"reward (\S+), ratios within (\S+)", printed)
    rewards, drifts = zip(*(map(float, step) for step in steps), strict=True)
    assert min(rewards[-3:]) > max(rewards[:3]) and max(drifts) < 0.01, printed


@pytest.mark.parametrize("production", [False, True])
def test_rays_own_command_runs_the_config(zoo, production):
    with Cluster() as cluster:
        if production:
            cluster.env |= {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_HA_PROXY": "1"}
        sources = {"sql": str(zoo["rank_3"].adapter)}
        config = cluster.write_config(model=str(zoo.base("llama")), adapters=sources)
        cluster.start(BIN / "serve", "run", config)
        wait_for(cluster.serving, 280)
        assert answers_like(cluster.client, "sql", zoo["rank_3"])


def test_the_application_binds_into_a_users_own_fastapi_application(zoo):
    with Cluster() as cluster:
        entry = zoo["rank_3"]
        prompt = entry.prompts[0]
        script = ROOT / "tests/serve/bound_in.py"
        printed = cluster.run(
            sys.executable, script, cluster.port, entry.base, entry.adapter, *prompt.token_ids
        )
    assert f"tokens: {prompt.reference.token_ids}" in printed


def test_a_failed_start_ends_with_its_cause(zoo):
    bad = next(entry for entry in zoo if entry.case.refusal)
    with Cluster() as cluster:
        flags = [
            "--model",
            bad.base,
            "--adapter",
            f"sql={bad.adapter}",
            "--port",
            str(cluster.port),
        ]
        ended = subprocess.run(
            [*LORAMUX, "serve", *flags], env=cluster.env, capture_output=True, text=True
        )
    assert ended.returncode == 1
    assert ended.stderr.splitlines()[-1].startswith("Error: Adapter 'sql': ")
