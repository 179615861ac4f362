import pytest
from torch import nn

from distrain import BATCH_SIZE
from tests.parts import PlainLoop, assert_same


@pytest.mark.slow
def test_a_compiled_graph_is_cut_at_the_buckets(make_trainer):
    def make_model(config):
        return nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600), nn.Linear(600, 3))

    class CountsGraphs(nn.CrossEntropyLoss):
        def forward(self, output, target):
            nodes, self.num_graphs = [output.grad_fn], 0
            for node in nodes:
                self.num_graphs += "Compiled" in node.name()
                nodes += [parent for parent, _ in node.next_functions if parent is not None]
            return super().forward(output, target)

    config = {BATCH_SIZE: 12, "size": 48, "lr": 0.001}
    trainer = make_trainer(
        model_creator=make_model,
        loss_creator=lambda config: CountsGraphs(),
        config=config,
        compile=True,
        num_workers=2,
        ddp_args={"bucket_cap_mb": 0.5},
    )
    plain = PlainLoop(config, make_model)
    plain.train()
    assert "overlap" in trainer.train(profile=True)["profile"]["fast_paths"]
    assert min(trainer.apply_all_operators(lambda op: op.criterion.num_graphs)) > 1
    assert_same(trainer.get_model().state_dict(), plain.model.state_dict(), atol=1e-5)
