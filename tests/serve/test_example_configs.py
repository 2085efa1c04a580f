"""The configs in examples/ pass Ray's schema and our settings, and build the right fleet."""

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from loramux.config import Settings
from loramux_serve import build_app, placement
from loramux_serve.config_file import read_config
from tests.serve.cluster import ROOT

EXAMPLES = ROOT / "examples"


def read_example(name):
    return yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())


def read_serve_config(name):
    content = read_example(name)
    return yaml.safe_load(content["spec"]["serveConfigV2"]) if name == "kuberay" else content


@pytest.mark.parametrize(
    ("name", "gpus_at_start", "gpus_per_replica", "max_replicas"),
    [("one_gpu", 1, 1, None), ("tensor_parallel_autoscaling", 0, 4, 4), ("kuberay", 0, 1, 4)],
)
def test_an_example_builds(name, gpus_at_start, gpus_per_replica, max_replicas, monkeypatch):
    content = read_serve_config(name)
    config = ServeDeploySchema.model_validate(content)
    assert config.model_dump(exclude_unset=True) == content  # Ray ignores names that it lacks
    (application,) = config.applications
    assert application.import_path == "loramux_serve:build_app"
    assert config.http_options.host == "127.0.0.1" or Settings.parse(application.args).tenants

    monkeypatch.setattr(placement, "_count_gpus", lambda: gpus_at_start)
    *_, engines = build_app(application.args)._bound_deployment.init_args
    engine = engines._bound_deployment
    bundles = engine._replica_config.placement_group_bundles
    assert sum(bundle.get("GPU", 0) for bundle in bundles) == gpus_per_replica
    autoscaling = engine._deployment_config.autoscaling_config
    assert (autoscaling and autoscaling.max_replicas) == max_replicas


def test_loramux_serve_reads_the_example_for_one_gpu():
    assert Settings.parse(read_config(EXAMPLES / "one_gpu.yaml")).max_model_len == 32768


def test_the_kubernetes_pods_have_room_for_the_fleet_and_expose_its_port():
    spec, config = read_example("kuberay")["spec"], read_serve_config("kuberay")
    settings = Settings.parse(config["applications"][0]["args"])
    (head,) = spec["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    (group,) = spec["rayClusterConfig"]["workerGroupSpecs"]
    (worker,) = group["template"]["spec"]["containers"]
    assert {"name": "serve", "containerPort": config["http_options"]["port"]} in head["ports"]
    assert int(worker["resources"]["limits"]["nvidia.com/gpu"]) == settings.tensor_parallel
    assert (group["minReplicas"], group["maxReplicas"]) == (
        settings.replicas,
        settings.max_replicas,
    )
    assert (head["image"], head["envFrom"]) == (worker["image"], worker["envFrom"])
    assert spec["upgradeStrategy"] == {"type": "None"} and settings.state_dir.startswith("s3://")
