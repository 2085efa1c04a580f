"""The package as a user gets it: installed into an empty environment, away from the checkout."""

import subprocess
import sys
import zipfile

import pytest

from loramux.demo import DEMO_ADAPTERS
from tests.api.server import wait_for
from tests.serve.cluster import ROOT, START_TIMEOUT_S, Cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

PACKAGES = ["app/loramux", "deployments/loramux_serve", "kernels/loramux_kernels"]


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "venv", folder / "builder")
    run(folder / "builder/bin/pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_holds_every_file_of_the_packages(wheel):
    held = set(zipfile.ZipFile(wheel).namelist())
    assert {f"{package.partition('/')[2]}/py.typed" for package in PACKAGES} <= held
    tracked = run("git", "-C", ROOT, "ls-files", *PACKAGES).split()
    assert {path.partition("/")[2] for path in tracked} <= held


@pytest.mark.parametrize(
    ("source", "trainer"),
    [("wheel", "train_while_sampling.py"), ("git", "train_against_reward.py")],
)
def test_an_installed_loramux_serves_the_demo_beside_a_users_own_modules(
    source, trainer, wheel, tmp_path
):
    run(sys.executable, "-m", "venv", tmp_path)
    package = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(tmp_path / "bin/pip", "install", "--constraint", ROOT / "constraints.txt", package)
    loramux = tmp_path / "bin/loramux"
    with Cluster() as cluster:
        cluster.env.pop("PYTHONPATH", None)
        for name in ("app", "deployments", "config", "main"):
            (cluster.home / f"{name}.py").write_text("raise SystemExit('the user\\'s own')")
        server = cluster.start(loramux, "serve", "--port", cluster.port)
        wait_for(lambda: "Try:" in cluster.log() or server.poll() is not None, START_TIMEOUT_S)
        assert [model.id for model in cluster.client.models.list()][1:] == sorted(DEMO_ADAPTERS)
        flags = ["--url", cluster.url, "-m", "pirate", "--temperature", 0, "--max-tokens", 8]
        assert "matey" in cluster.run(loramux, "chat", "Why do cats purr?", *flags)
        assert cluster.http.get("/static/main.js").is_success

        # The trainer has PEFT, and this server does not.
        cluster.env["RAY_ADDRESS"] = cluster.log().split("Ray is at ")[1].split()[0]
        assert "step 0" in cluster.run(sys.executable, ROOT / "examples" / trainer, "--steps", 1)
