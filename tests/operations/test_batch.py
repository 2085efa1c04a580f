"""`loramux batch`: every line gets one answer, whatever the line and however the run ends."""

import asyncio
import fcntl
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from loramux import BatchLLM, LoramuxError
from loramux.batch import lines, sender
from loramux.engine.engine import Engine
from loramux_serve import cli
from tests.api.server import wait_for
from tests.serve.cluster import ROOT, Cluster, free_port

TWO_NODES = """
import signal
from ray.cluster_utils import Cluster

cluster, node = Cluster(), {"node_ip_address": "127.0.0.1", "num_cpus": 2}
cluster.add_node(include_dashboard=False, **node)
cluster.add_node(**node)
print("Up at", cluster.address)
signal.pause()
"""


def request(custom_id, url="/v1/completions", **body):
    body = {"prompt": [5, 6], "max_tokens": 2} | body if url == "/v1/completions" else body
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(line, ensure_ascii=False)


def parse_answers(content):
    return [json.loads(line) for line in content.split(b"\n") if line.strip()]


@pytest.fixture
def run(shop, tmp_path):
    def run_batch(content=None, who="alice", *flags):
        if content is not None:
            as_bytes = content if isinstance(content, bytes) else "\n".join(content).encode()
            (tmp_path / "in.jsonl").write_bytes(as_bytes)
        shop.command(who, "batch", tmp_path / "in.jsonl", tmp_path / "out.jsonl", *flags)
        return parse_answers((tmp_path / "out.jsonl").read_bytes())

    return run_batch


def zoo_requests(zoo):
    """A line for each of two adapters and the base, with the tokens that PEFT gives."""
    cases = {name: (name, zoo[name].prompts[1].reference) for name in ("rank_3", "rank_7")}
    cases[str(zoo.base("llama"))] = "rank_3", zoo["rank_3"].prompts[1].base_reference
    greedy = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    texts = [
        request(f"{model}\u2028", model=model, prompt=zoo[name].prompts[1].token_ids, **greedy)
        for model, (name, _) in cases.items()
    ]
    return texts, {f"{model}\u2028": case[1].token_ids for model, case in cases.items()}


def list_tokens(answers):
    return {e["custom_id"]: e["response"]["body"]["choices"][0]["token_ids"] for e in answers}


def test_adapters_and_routes_mix_and_each_bad_line_gets_an_error_line(shop, run, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_LENGTH", 500)
    version = shop.add("alice", "sql", 1)
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    good = [request("text", model="sql"), request(7, "/v1/chat/completions", **chat)]
    bad = {
        '{"custom_id": "cut", "url"': "not one whole JSON object",
        "[1]": "not a JSON object",
        '{"url": "/tokenize", "body": {}}': "custom_id: Field required",
        request("text"): "Line 1 has the custom_id 'text' already",
        request("admin", "/v1/adapters", name="x"): "a batch takes only",
        request("away", "http://127.0.0.1/v1/completions"): "a batch takes only",
        request("streamed", stream=True): "cannot stream",
        request("long", prompt="x" * 500): "past the limit",
        request("latin", prompt="\udce9"): "not UTF-8",
        request("absent", model="absent"): "does not exist",
        request("typo", "/generate", inputs="a", parameters={"adapter_id": "sq"}): "is not under",
        request("wrong", temperature=-1): "temperature",
    }
    answers = run("\n".join([*good, "", *bad]).encode(errors="surrogateescape"), "alice")
    assert len(answers) == len({each["id"] for each in answers}) == len(good) + len(bad)
    by_id = {each["custom_id"]: each for each in answers}
    assert by_id["text"]["response"]["body"]["adapter_version"] == version
    assert (by_id[7]["error"], by_id[7]["response"]["body"]["object"]) == (None, "chat.completion")
    assert by_id["absent"]["response"]["status_code"] == 404 and by_id["admin"]["response"] is None
    messages = [each["error"]["message"] for each in answers if each["error"]]
    assert "Line 4: It is not one" in messages[0]
    for cause in bad.values():
        messages.remove(next(message for message in messages if cause in message))


def test_a_run_goes_on_from_any_point_and_however_the_file_was_saved_again(shop, run, tmp_path):
    texts, out = [*map(request, "abc"), "bad", "bad", request("a")], tmp_path / "out.jsonl"
    ids = sorted(each["id"] for each in run(texts))
    whole, sent = out.read_bytes(), shop.replicas["replica0"].engine.requests
    saved_again = ("\ufeff" + " \r\n\ufeff".join(texts) + "\r\n\r\n").encode()
    for length in (0, 3, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) - 9, len(whole)):
        out.write_bytes(kept := whole[:length])
        kept, num_sent = kept[: kept.rfind(b"\n") + 1], len(sent)
        assert sorted(each["id"] for each in run(saved_again)) == ids
        assert out.read_bytes().startswith(kept)
        assert len(sent) - num_sent == 3 - kept.count(b"status_code")
    first, _, *rest = whole.splitlines()
    out.write_bytes(b"\r\n".join([b"\xef\xbb\xbf" + first, b"", *rest, b""]))  # edited by hand
    assert sorted(each["id"] for each in run()) == ids
    assert run([*texts, request("added")])[-1]["custom_id"] == "added"


@pytest.mark.parametrize("other", [b"my notes", b'{"id": [1]}\n', b"\n1\n", None])
def test_an_output_that_is_not_this_inputs_is_left_alone(run, tmp_path, other):
    run([request("a")])
    out = tmp_path / "out.jsonl"
    out.write_bytes(before := other or out.read_bytes() + b'{"id":"ba')
    with pytest.raises(LoramuxError, match="answers no line"):
        run([request("a", max_tokens=3)])
    assert out.read_bytes() == before


def test_a_fault_that_is_no_lines_own_stops_the_run_and_writes_nothing(run, tmp_path):
    with pytest.raises(LoramuxError, match="No such file"):
        run()
    with pytest.raises(LoramuxError, match="not text in UTF-8"):
        run(request("a").encode("utf-16"))
    one = json.loads(request("a"))
    for whole in (json.dumps([one]), json.dumps([one], indent=2), json.dumps(one, indent=2)):
        with pytest.raises(LoramuxError, match="each request on one line"):
            run([whole])
    with pytest.raises(LoramuxError, match="not known"):
        run([request("a")], "nobody")
    with (out := tmp_path / "out.jsonl").open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(LoramuxError, match="Another run"):
            run()
    words = ["batch", str(tmp_path / "in.jsonl"), str(out)]
    for flags, cause in [
        (["--url", f"http://127.0.0.1:{free_port()}"], "did not answer"),
        (["--url", "http://127.0.0.1:1", "--model", "m"], "not both"),
        (["--adapter-dir", "folder"], "need --model"),
    ]:
        assert cause in str(CliRunner().invoke(cli.app, words + flags).exception)
    assert out.read_bytes() == b""


@pytest.mark.slow
def test_a_quota_and_an_outage_are_waited_out(open_shop, tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "RETRY_S", 0.02)
    (tmp_path / "in").write_text("\n".join(map(request, "ab")))
    with open_shop() as shop, ThreadPoolExecutor(1) as thread:
        key = shop.new_tenant("slow", max_concurrent_requests=1)
        words = ["batch", tmp_path / "in", tmp_path / "out", "--url", shop.url, "--api-key", key]
        shop.allow_steps(0)
        running = thread.submit(CliRunner().invoke, cli.app, list(map(str, words)))
        wait_for(lambda: ("loramux_refusals_total", "rate_limit_exceeded") in shop.metrics())
        shop.router._sessions.closed = True
        shop.allow_steps()
        wait_for(lambda: ("loramux_refusals_total", "unavailable") in shop.metrics())
        shop.router._sessions.closed = False
        assert running.result().exit_code == 0
    assert [each["error"] for each in parse_answers((tmp_path / "out").read_bytes())] == [None] * 2


def test_a_sleeping_server_is_waited_for():
    asleep = [lines.RawReply(503, b"{}", retry_after_s=0)] * 2 * sender.MAX_TRIES
    answers = []

    async def send(method, path, body):
        if method == "POST" and asleep:
            return asleep.pop()
        return lines.RawReply(200, b'{"sleeping": true}')

    batch = iter([lines.Line.parse(1, request("a"))])
    asyncio.run(sender.answer_all(send, batch, 1, lambda *answer: answers.append(answer)))
    assert [has_failed for _, _, has_failed in answers] == [False]


def test_a_batch_in_this_process_answers_as_peft_does(zoo, tmp_path):
    texts, expected = zoo_requests(zoo)
    (tmp_path / "in").write_text("\n".join(texts))
    words = ["batch", tmp_path / "in", tmp_path / "out", "--model", zoo.base("llama")]
    words += ["--adapter-dir", zoo.folder / "adapters", "--device", "cpu", "--pool-bytes", "16MiB"]
    result = CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)
    assert "3 of 3 lines, 0 of them with an error" in result.stderr
    assert list_tokens(parse_answers((tmp_path / "out").read_bytes())) == expected


@pytest.mark.slow
def test_an_engine_that_dies_in_this_process_stops_the_batch(zoo, monkeypatch):
    with BatchLLM(zoo.base("llama"), device="cpu", pool_bytes="16MiB") as llm:
        answers = llm.answer([request("long", max_tokens=9, ignore_eos=True), "", "bad"])
        assert [json.loads(each)["custom_id"] for each in answers] == ["long", None]
        monkeypatch.setattr(Engine, "step", lambda _: 1 / 0)
        with pytest.raises(LoramuxError, match="ZeroDivisionError"):
            llm.answer([request("a")])
    with pytest.raises(LoramuxError, match="closed"):
        llm.answer([request("a")])


def test_a_setting_that_a_batch_would_ignore_is_refused():
    with pytest.raises(LoramuxError, match="state_dir is a server's setting"):
        BatchLLM("unused", state_dir="store")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_ray_data_example_on_two_nodes(zoo):
    texts, expected = zoo_requests(zoo)
    with Cluster() as cluster:
        (cluster.home / "in.jsonl").write_text("\r\n".join(texts))
        cluster.env["RAY_worker_niceness"] = "0"  # or a busy machine starves the workers
        nodes = cluster.start(sys.executable, "-u", "-c", TWO_NODES)
        wait_for(lambda: "Up at" in cluster.log() or nodes.poll() is not None, 280)
        cluster.env["RAY_ADDRESS"] = cluster.log().split("Up at ")[1].split()[0]
        cluster.run(
            *(sys.executable, ROOT / "examples/ray_data_batch.py"),
            *(cluster.home / "in.jsonl", cluster.home / "out", "--workers", 2, "--rows", 1),
            *("--model", zoo.base("llama"), "--adapter-dir", zoo.folder / "adapters"),
        )
        files = list((cluster.home / "out").glob("*.jsonl"))
        answers = [each for path in files for each in parse_answers(path.read_bytes())]
    assert len(answers) == 3 and list_tokens(answers) == expected
