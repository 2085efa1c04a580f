"""The example dashboard and alerts ask only for what a server really exports."""

import json
import re
from collections import defaultdict

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.serve.cluster import ROOT

FIXED_LABELS = ("state", "outcome", "kind", "use", "tier")


def list_queries():
    """Each query, with the text in which its labels are shown."""
    for panel in json.loads((ROOT / "examples/grafana_dashboard.json").read_text())["panels"]:
        yield from ((each["expr"], each["legendFormat"]) for each in panel["targets"])
    for rule in yaml.safe_load((ROOT / "examples/alerts.yaml").read_text())["groups"][0]["rules"]:
        yield rule["expr"], rule["annotations"]["summary"]


@pytest.fixture(scope="module")
def exported(shop):
    """For each metric, its labels and their values."""
    shop.split("root", "canary", {"base": 1}).raise_for_status()
    assert shop.ask("bob", "canary").is_success and shop.ask("bob", "absent").is_client_error
    shop.wait_until_idle()
    found = defaultdict(set, {"up": set()})
    for family in text_string_to_metric_families(shop.call("root", "GET /metrics").text):
        for sample in family.samples:
            found[sample.name].update(sample.labels.items())
    return dict(found)


def find_unknown(exported, query, shown=""):
    selectors = re.findall(r"\b(loramux_\w+|up\b)(?:{([^}]*)})?", query)
    assert selectors
    grouped = ",".join(re.findall(r"(?:by|on) \(([^)]*)\)", query))
    common = {*re.findall(r"\w+", grouped), *re.findall(r"(\w+) ?}}", shown)}
    unknown = []
    for metric, matchers in selectors:
        pairs, matched = exported.get(metric, set()), re.findall(r'(\w+)="([^"]*)"', matchers)
        unknown += {metric} - exported.keys()
        unknown += {*common, *dict(matched)} - {"job", "instance", *dict(pairs)}
        unknown += [pair for pair in matched if pair[0] in FIXED_LABELS and pair not in pairs]
    return unknown


def test_every_metric_label_and_value_exists(exported):
    queries = list(list_queries())
    assert len(queries) > 20
    assert [each for each in queries if find_unknown(exported, *each)] == []


@pytest.mark.parametrize(
    "query",
    ["loramux_tokens", "sum by (adapter) (loramux_tokens_total)", 'loramux_pool_pages{use="KV"}'],
)
def test_a_wrong_one_would_be_noticed(exported, query):
    assert find_unknown(exported, query)
