"""What may be imported before workers on GPUs are forked."""

import importlib
import os

from tests.gpu.parts import needs
from tests.runtime.test_preimports import Library, importing


@needs(2)
def test_a_library_may_count_gpus_but_not_start_cuda(tmp_path, monkeypatch, make_trainer):
    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site)
    counts = Library(
        site, "import torch\nVALUE = torch.cuda.is_available() * torch.cuda.device_count()"
    )
    starts = Library(site, "import torch\nVALUE = torch.ones(1, device='cuda').item()")
    names = counts.name, starts.name

    def read():
        modules = map(importlib.import_module, names)
        return [(os.getpid() != module.IMPORTED_BY, module.VALUE) for module in modules]

    for is_second in (False, True):
        with make_trainer(num_workers=2, use_gpu=True, **importing(counts, starts)) as trainer:
            assert trainer.apply_all_workers(read) == [[(is_second, 1), (False, 1)]] * 2
            assert trainer.train()["num_samples"] == 101
