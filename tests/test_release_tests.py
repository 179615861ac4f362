"""The runner's verdicts and the cluster files. The long runs themselves are `make release`."""

import json
import os
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import ray
import yaml

from release_tests import __main__ as runner
from release_tests import equality
from release_tests.benchmark import contenders, workloads
from release_tests.context import Context, expect
from tests.scripts import ROOT, run_python
from tests.sharding.parts import HAS_FSDP

FILES = ROOT / "release_tests/cluster"


def misses(context):
    context.figures["gap"] = 0.5
    expect(False, "too large")


@pytest.mark.parametrize(
    ("test", "row"),
    [
        (lambda context: context.figures.update(workers=[3, 2]), "pass | 0 | workers: 3 / 2 |"),
        (misses, "fail | 0 | gap: 0.5; too large |"),
        (lambda context: 1 / 0, "fail | 0 | ZeroDivisionError: division by zero |"),
        (equality.by_ddp, "skip | 0 | needs 2 GPU(s), and the cluster has 0 |"),
    ],
)
def test_a_verdict_keeps_its_figures_and_its_reason(cluster, tmp_path, test, row):
    outcome = runner.outcome_of(test, Context("cuda", str(tmp_path), None, False))
    table = runner.as_table([{"test": "t", "device": "cuda"} | outcome | {"seconds": 0}])
    assert table.splitlines()[-1] == f"| t | cuda | {row}"


def test_the_cluster_file_fits_rays_schema():
    config = yaml.safe_load((FILES / "ray-cluster.yaml").read_text())
    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(config, schema)
    assert [node["resources"]["GPU"] for node in config["available_node_types"].values()] == [4, 4]


def test_the_ray_jobs_pods_fit_kubernetes_schema():
    cluster = yaml.safe_load((FILES / "rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}} | group["template"]
        kubernetes_validate.validate(pod, kubernetes_validate.latest_version(), strict=True)
    pinned = f"ray=={cluster['rayVersion']}"
    assert pinned in (ROOT / "constraints.txt").read_text()
    assert f"ray:{cluster['rayVersion']}-" in (FILES / "Dockerfile").read_text()


@pytest.mark.parametrize("run", [contenders.plain, contenders.distrain])
def test_the_benchmarks_clock_counts_the_timed_samples(tmp_path, run):
    run(workloads.Job("transformer", 1, "cpu", str(tmp_path), os.getpid(), share=0.025))
    (reading,) = (json.loads(path.read_text()) for path in tmp_path.iterdir())
    assert reading["samples"] == (2 * 2 - 2) * 128 and 2 < reading["loss"] < 2.6


@pytest.mark.slow
def test_the_gpu_check_runs_with_the_cpu_as_its_device_and_without_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError('there is no Ray here')")
    options = ["--device=cpu", "--models=small", "--rounds=1", f"--out={tmp_path}/table.md"]
    options += ["-k", "one_worker"]  # `make test` runs the others
    run_python("-m", "release_tests.gpu_check", *options, PYTHONPATH=f"{tmp_path}:{ROOT}")
    rows = [line.split(" | ")[:2] for line in (tmp_path / "table.md").read_text().splitlines()]
    assert [
        "| test_training.py::test_one_worker_matches_a_plain_loop_on_the_cpu[cpu]",
        "pass",
    ] in rows
    assert ["| DDP path: small in bf16", "pass"] in rows
    assert ["| FSDP", "pass" if HAS_FSDP else "skip"] in rows
