import pytest

from loramux import AdapterError
from loramux.adapters.sources.access import AdapterDirs, SourcePolicy
from loramux.errors import ForbiddenError
from tests.zoo import edits


@pytest.fixture
def served(tmp_path, copy_of):
    """A folder of adapters, with links that stay inside it and links that lead out."""
    root, private = tmp_path / "adapters", copy_of("rank_1", to=tmp_path / "adapters-private")
    for name in ("sql", "team/run/checkpoint-5", ".partial", "odd@name", "leaky"):
        copy_of("rank_3", to=root / name)
    (root / "latest").symlink_to("team/run/checkpoint-5")
    (root / "outside").symlink_to(private)
    (root / "loop").symlink_to("loop")
    (root / "leaky" / edits.WEIGHTS).unlink()
    (root / "leaky" / edits.WEIGHTS).symlink_to(private / edits.WEIGHTS)
    return root


def test_folders_are_served_under_their_relative_paths(served, open_store, tmp_path):
    (tmp_path / "mount").symlink_to(served)
    folders = AdapterDirs([tmp_path / "missing", tmp_path / "mount"])
    assert folders.names() == ["latest", "leaky", "sql", "team/run/checkpoint-5"]
    assert open_store().put(folders.find("latest")).summary.lora_ranks == (3,)


def test_no_name_or_link_leads_out_of_adapter_dirs(served, open_store):
    folders = AdapterDirs([served])
    private = str(served.with_name("adapters-private"))
    for name in (
        "outside",
        "../adapters-private",
        private,
        "sql/",
        "team",
        "loop",
        "\0",
        "x" * 256,
    ):
        assert folders.find(name) is None
    with pytest.raises(ForbiddenError, match="leads out"):
        open_store().put(folders.find("leaky"))


def test_a_client_may_name_a_folder_under_adapter_dirs(served, open_store, monkeypatch):
    monkeypatch.chdir(served.parent)
    policy, store = SourcePolicy([served], []), open_store()
    for text in (str(served / "sql"), "sql", "adapters/sql", "team/../sql"):
        assert store.put(policy.parse(text)).summary.lora_ranks == (3,)
    with pytest.raises(AdapterError, match="no such folder"):
        store.put(policy.parse("acme/typo"))


def test_a_client_learns_nothing_about_other_folders(served, open_store):
    policy = SourcePolicy([served], [])
    private = str(served.with_name("adapters-private"))
    for text in (private, f"{private}-missing", "../adapters-private", "outside", "~", "", "a\0"):
        with pytest.raises(ForbiddenError, match="not under adapter_dirs"):
            policy.parse(text)
    with pytest.raises(ForbiddenError, match="leads out"):
        open_store().put(policy.parse("leaky"))
    assert SourcePolicy([], [private]).parse(private).label == private


def test_allowed_prefixes_match_whole_components():
    policy = SourcePolicy([], ["hf://acme", "hf://other/sql", "s3://bucket/loras/"])
    for url in ("hf://acme/x", "hf://other/sql@v1/run", "s3://bucket/loras/a/b"):
        assert policy.parse(url).label == url
    assert policy.parse("acme/x").label == "hf://acme/x"
    assert SourcePolicy([], ["hf://"]).parse("any/one").label == "hf://any/one"
    for text in (
        "hf://acme-labs/x",
        "hf://acme/../other/x",
        "hf://other/sql2",
        "other/x",
        "s3://bucket/loras-private/a",
        "s3://bucket/loras/../a",
        "file:///etc",
    ):
        with pytest.raises(ForbiddenError):
            policy.parse(text)
