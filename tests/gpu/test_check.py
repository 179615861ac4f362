"""``check`` on GPUs. Where there is only one, its two workers share it."""

from torch import nn

from tests.check.parts import check, mlp
from tests.gpu.parts import needs


@needs(1)
def test_dropout_batchnorm_and_fp16_are_no_finding():
    findings = check(
        model_creator=lambda config: mlp(config, nn.BatchNorm1d(8), nn.Dropout(0.3)),
        num_workers=8,
        use_gpu=True,
        precision="fp16",
    )
    assert (findings, findings.not_run) == ([], {})
