"""The soak in short, and proof that its checks can fail."""

import dataclasses
import math
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from tests.serve.cluster import ROOT
from tests.soak import billing
from tests.soak.ledger import Ledger
from tests.soak.reference import TOLERANCE, Answer, ChatAnswer, PooledAnswer, Reference, draw
from tests.soak.request_log import RequestLog
from tests.soak.tally import Tally
from tests.soak.watch import Watch
from tests.zoo import cached_zoo

ECHO_AFTER_RUNNING = "import sys\nfor line in sys.stdin: exec(line); print(flush=True)"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_short_soak_passes():
    command = [sys.executable, "-m", "tests.soak", "--seconds", "24"]
    with subprocess.Popen(command, cwd=ROOT) as soak:
        try:
            assert soak.wait() == 0
        finally:
            soak.terminate()  # if killed, as `subprocess.run` would, it leaves its server running
            soak.wait()


@pytest.fixture(scope="module")
def reference():
    return Reference(cached_zoo().base("llama"))


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_the_reference_notices_another_version_token_seed_or_logprob(reference, temperature):
    prompt, token_ids, logprobs = [40, 7, 8, 9], [], []
    with reference.tuned(1) as run:
        for position in range(len(prompt), 16):
            logits = run(prompt + token_ids).logits[0, -1:]
            token_ids.append(int(draw(logits, temperature, 5, position)))
            logprobs.append(float(logits.log_softmax(1)[0, token_ids[-1]]))

    def find_fault(**changes):
        answer = Answer(1, prompt, temperature, 5, token_ids, logprobs=[])
        return dataclasses.replace(answer, **changes).check(reference)[0]

    assert find_fault(logprobs=logprobs) is None
    assert find_fault(adapter_number=2) and find_fault(adapter_number=None)
    assert "token 11" in find_fault(token_ids=[*token_ids[:-1], token_ids[-1] ^ 1])
    assert "logprob" in find_fault(logprobs=[logprobs[0] + 2 * TOLERANCE, *logprobs[1:]])
    assert bool(find_fault(seed=6)) == bool(temperature)


def test_the_reference_notices_a_token_that_a_grammar_rules_out_or_that_loses(reference):
    def find_fault(text):
        token_ids = reference.tokenizer.encode(text)
        return Answer(1, [40, 7], 0, 0, token_ids, [], ('"the B"', '"the C"')).check(reference)[0]

    assert sorted(bool(find_fault(f'"the {letter}"')) for letter in "BC") == [False, True]
    assert "rules out" in find_fault('"the D"')


def test_the_reference_notices_another_text_vector_or_verdict(reference):
    chat = ChatAnswer(1, "the sea", 0, 0, max_tokens=0, text="", usage=(20, 0))
    assert chat.check(reference)[0] is None
    assert dataclasses.replace(chat, max_tokens=2, usage=(20, 2)).check(reference)[0]
    with reference.tuned(-1) as run:
        logits = run([40, 7]).logits[0].tolist()
    verdicts = [PooledAnswer(number, [40, 7], None, logits).check(reference) for number in (-1, -2)]
    assert [bool(fault) for fault, _ in verdicts] == [False, True]
    assert PooledAnswer(1, [40, 7], "mean", [128**-0.5] * 128).check(reference)[0]


@pytest.mark.parametrize(
    ("counted", "losses", "passes"),
    [(5, [], True), (10, [], True), (11, [], False), (4, [], False), (0, [(0, math.inf)], True)],
)
def test_usage_may_be_neither_too_high_nor_too_low(monkeypatch, counted, losses, passes):
    monkeypatch.setattr(billing, "MOST_LOST_S", 0)
    bill, tally = billing.Billing(), Tally()
    bill.note_answered(("acme", "sql"), 5)
    bill.note_cut_short(("acme", "sql"), 5)
    rows = [{"tenant": "acme", "adapter": "sql", "prompt_tokens": counted, "completion_tokens": 0}]
    bill.judge(lambda: rows, losses, tally)
    assert (not tally.failures["usage"]) == passes


@pytest.mark.parametrize(
    ("versions", "is_lost", "passes"),
    [
        ("a", False, True),
        ("", True, True),
        ("", False, False),
        ("b", True, False),
        ("aa", True, False),
    ],
)
def test_an_answer_needs_one_true_line_in_the_log(monkeypatch, versions, is_lost, passes):
    monkeypatch.setattr(billing, "MOST_LOST_S", 0)
    log, tally = RequestLog(), Tally()
    log.note_answered("r", "acme", "a", 5)
    line = {"id": "r", "tenant": "acme", "prompt_tokens": 3, "completion_tokens": 2}
    lines = [line | {"version": version} for version in versions]
    log.judge(lambda: lines, [(0, math.inf)] * is_lost, tally)
    assert (not tally.failures["log"]) == passes


def test_an_old_version_may_answer_only_requests_from_before_the_swap_was_confirmed():
    ledger = Ledger()
    ledger.expect("sql", {"old", "new"})
    during = time.monotonic()
    ledger.expect("sql", {"new"})
    time.sleep(0.001)
    assert ledger.allows("sql", "old", during) and ledger.allows("sql", "new", during)
    assert not ledger.allows("sql", "old", time.monotonic())
    assert not ledger.allows("sql", "another name's", during)


@pytest.mark.parametrize(
    ("statement", "failed_bars"),
    [
        ("pass", []),
        ("leak = b'x' * 2**26", ["memory"]),
        ("leak = [open('/dev/null') for _ in range(20)]", ["descriptors"]),
    ],
)
def test_the_watch_notices_leaked_memory_and_descriptors(statement, failed_bars):
    # In a new process: earlier tests leave enough freed room in this one's heap to hide a leak.
    command = [sys.executable, "-c", ECHO_AFTER_RUNNING]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        watch = Watch(SimpleNamespace(processes=lambda _: [child], serving=dict))

        def sample_after(line):
            print(line, file=child.stdin, flush=True)
            assert child.stdout.readline()
            watch.sample()
            return time.monotonic()

        between = sample_after("pass")
        sample_after(statement)
    watch.judge((-math.inf, between), (between, math.inf), tally := Tally())
    assert [bar for bar, failures in tally.failures.items() if failures] == failed_bars
