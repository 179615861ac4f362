import logging
import os

import pytest
import torch

import gpu_emulator
from distrain.runtime.launchers.local import launcher
from tests.gpu.parts import needs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs(1))])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _enough_gpus(request, monkeypatch):
    """Skips a test that cannot run here. Workers share one GPU if its marker allows that."""
    if request.node.get_closest_marker("emulated") and not gpu_emulator.is_active():
        pytest.skip("needs the emulator")
    marker, count = request.node.get_closest_marker("gpus"), torch.cuda.device_count()
    if marker is None or count >= marker.args[0]:
        return
    if not (count and marker.kwargs.get("may_share")):
        pytest.skip(f"needs {marker.args[0]} GPU(s)")
    start = launcher.LocalLauncher.start

    def start_as_if_on_its_own_host(self, slot):
        """NCCL refuses two ranks on one GPU only if they are on one host. It then uses sockets."""
        self._variables |= {"NCCL_HOSTID": f"host-{slot}", "NCCL_SOCKET_IFNAME": "lo"}
        return start(self, slot)

    first = launcher.visible_gpus()[:1]
    monkeypatch.setattr(launcher, "share_gpus", lambda free, amount, count: [first] * count)
    monkeypatch.setattr(launcher.LocalLauncher, "start", start_as_if_on_its_own_host)
    request.node.user_properties.append(("note", "its workers share one GPU"))


def pytest_itemcollected(item):
    # A recovery would hide the fault that has caused it.
    item.add_marker(pytest.mark.filterwarnings("error:(?s).*Going on with . worker"))


@pytest.fixture(scope="module")
def gpu_cluster():
    """A Ray that finds the GPUs by itself."""
    ray = pytest.importorskip("ray", exc_type=ImportError)
    os.environ["RAY_prestart_worker_first_driver"] = "0"  # noqa: SIM112
    ray.init("local", num_cpus=16, include_dashboard=False, logging_level=logging.ERROR)
    del os.environ["RAY_prestart_worker_first_driver"]  # noqa: SIM112
    yield
    ray.shutdown()
