"""What the packages promise as a whole."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import loramux
from loramux.config import Settings

ROOT = Path(__file__).parent.parent


def test_no_two_classes_share_a_name():
    sources = [
        file for root in ("app", "deployments", "kernels") for file in (ROOT / root).rglob("*.py")
    ]
    nodes = [node for file in sources for node in ast.walk(ast.parse(file.read_text()))]
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert counts["LLM"] == 1
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize(
    ("page", "model"), [("configuration.md", Settings), ("python-api.md", loramux.SamplingParams)]
)
def test_every_setting_and_option_is_documented(page, model):
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs" / page).read_text()))
    assert set(model.model_fields) <= named


def test_links_between_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                ]
                assert anchor in slugs, (page.name, anchor)
