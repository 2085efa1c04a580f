"""Each client's own tool loop, as docs/clients.md shows it, in a process of its own."""

import os
import subprocess
import sys

import pytest

from tests.api.scripted import saying, scripted_server
from tests.clients.run_recipe import PAGE, read_recipes
from tests.zoo import cached_zoo

pytestmark = pytest.mark.slow

NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "NO_PROXY": "127.0.0.1",
}
LOOPS_THAT_DROP_REASONING = {"openai_agents_sdk": 2, "langchain": 2}
"""Those over Chat Completions, where these two do not send it back."""
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Tromsø"}}\n</tool_call>'
TURNS = [
    f"<think>\nTables know.\n</think>\n\n{CALL}",
    "<think>\nGood.\n</think>\n\nAt five past two.",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(cached_zoo(), tmp_path_factory.mktemp("clients")) as server:
        yield server


@pytest.mark.parametrize("name", read_recipes()[1])
def test_a_client_calls_the_tool_and_gets_the_answer(server, name):
    (replica,) = server.replicas.values()
    replica.engine.requests.clear()
    saying(server, *TURNS * 10)
    command = [sys.executable, "-m", "tests.clients.run_recipe", name, server.url, "qwen3"]
    env = os.environ | NO_TELEMETRY
    run = subprocess.run(command, env=env, cwd=PAGE.parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    prompts = [server.tokenizer.decode(each.prompt_token_ids) for each in replica.engine.requests]
    assert len(prompts) >= 4
    assert run.stdout.splitlines().count("At five past two.") == len(prompts) // 2
    for first, second in zip(prompts[::2], prompts[1::2], strict=True):
        assert '"name": "tide"' in first and "high water in Tromsø" in first
        assert CALL in second and "<tool_response>\n14:05 in Tromsø\n</tool_response>" in second
    num_forgotten = sum("Tables know." not in each for each in prompts[1::2])
    assert num_forgotten == LOOPS_THAT_DROP_REASONING.get(name, 0)
