"""The Ray that ``distrain tune`` starts while it imports. test_endings.py runs on a real one."""

from unittest.mock import Mock

import pytest

from distrain.sweeps.run import head_start
from tests.scripts import run_python


def test_neither_torch_nor_ray_is_imported_before_the_command_can_start_ray():
    code = "import sys, distrain.cli; print(sorted({'torch', 'ray'} & sys.modules.keys()))"
    assert run_python("-c", code).strip() == "[]"


@pytest.mark.parametrize(
    ("variable", "num_cpus", "is_kept"),
    [("KMP_INIT_AT_FORK", 2, True), ("HF_HOME", 2, False), ("KMP_INIT_AT_FORK", 3, False)],
)
def test_it_is_replaced_if_the_file_needs_another(monkeypatch, variable, num_cpus, is_kept):
    lease = Mock()
    monkeypatch.setattr("distrain.runtime.launchers.ray.cluster.RayLease", lambda: lease)
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 2})
    monkeypatch.setattr("gc.freeze", lambda: None)
    with head_start.early_ray(None):
        monkeypatch.setenv(variable, "set by the creators")
        head_start.drop_unless_it_fits(num_cpus)
        assert lease.release.call_count == (not is_kept)
    assert lease.release.call_count == 1
