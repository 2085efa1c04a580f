"""What `GET /v1/adapters` finds, counts and explains."""

import shutil
import unicodedata

import pytest

from tests.api.server import Server

DECOMPOSED = unicodedata.normalize("NFD", "Über")
NAMES = ["customer-123", "İstanbul", DECOMPOSED, "Straße", "DIYARBAKIR", "broken"]


@pytest.fixture(scope="module")
def folders(zoo, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for name in NAMES:
        shutil.copytree(zoo["bad_nan" if name == "broken" else "rank_1"].adapter, root / name)
    return root


@pytest.fixture(scope="module")
def http(zoo, folders, tmp_path_factory):
    state_dir = tmp_path_factory.mktemp("state")
    with Server(zoo.base("llama"), state_dir, adapter_dirs=[folders]) as server:
        yield server.http


def listing(http, **query):
    return http.get("/v1/adapters", params=query).raise_for_status().json()


@pytest.mark.parametrize(
    ("search", "name"),
    [
        (" customer-123\N{NO-BREAK SPACE}", "customer-123"),
        ("istanbul", "İstanbul"),
        ("über", DECOMPOSED),
        ("ÜBER", DECOMPOSED),
        ("STRASSE", "Straße"),
        ("Diyarbak\N{LATIN SMALL LETTER DOTLESS I}r", "DIYARBAKIR"),
    ],
)
def test_search_finds_a_name_as_people_type_it(http, search, name):
    assert [adapter["name"] for adapter in listing(http, search=search)["data"]] == [name]


def test_total_counts_the_matches_on_every_page(http):
    assert listing(http, limit=2, after="c")["total"] == len(NAMES)
    assert listing(http, limit=1, search="st")["total"] == 3


def test_a_folder_that_failed_shows_its_cause_until_it_changes(http, folders, zoo):
    def error():
        return listing(http, search="broken")["data"][0]["error"]

    assert error() is None
    assert http.get("/v1/models/broken").status_code == 400
    assert "NaN" in error()
    shutil.copytree(zoo["rank_1"].adapter, folders / "broken", dirs_exist_ok=True)
    assert error() is None
