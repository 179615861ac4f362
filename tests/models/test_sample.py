"""A sample of `python -m release_tests.models`, and whether that can tell right from wrong."""

from dataclasses import replace

import pytest

from release_tests.models.__main__ import CASES, as_table, has_passed, run
from release_tests.models.case import own_loss
from release_tests.models.experiments import EXPERIMENTS, Outcome, Verdict
from tests.scripts import ROOT
from tests.sharding.parts import needs_fsdp

BY_NAME = {case.name: case for case in CASES}
BALANCED = "MixtralForCausalLM with its balancing loss"


def outcome(case, experiment):
    return dict(run(case, [experiment]))[experiment]


def counting(case, count):
    """The case with the hook that the manual shows."""

    def add_count(model, args, batch, output):
        output["loss_count"] = count(batch)

    def build():
        model = case.build()
        model.register_forward_hook(add_count, with_kwargs=True)
        return model

    return replace(case, build=build)


def num_labels(batch):
    return (batch["labels"][:, 1:] != -100).sum()


@pytest.mark.parametrize(
    ("name", "experiment"),
    [
        ("ModernBertForMaskedLM", "accumulated"),
        ("T5ForConditionalGeneration", "micro-batched"),
        ("Prefix tuning", "recomputed"),
        ("WavLMForCTC", "accumulated"),
        ("ViTMAEForPreTraining", "accumulated"),
        ("Prompt tuning", "accumulated"),
        ("UNet2DConditionModel", "accumulated"),
        (BALANCED, "one worker"),
        pytest.param("DoRA", "fsdp", marks=[needs_fsdp, pytest.mark.slow]),
    ],
)
def test_a_model_trains_as_in_a_plain_loop(name, experiment):
    verdict, detail = outcome(BY_NAME[name], experiment)
    assert verdict is Verdict.EXACT, detail


@pytest.mark.parametrize(
    ("name", "reason"),
    [(BALANCED, "balance"), ("CLIPModel", "negatives"), ("SiglipModel", "negatives")],
)
def test_a_loss_that_spans_the_batch_is_refused_with_what_to_write(name, reason):
    verdict, detail = outcome(BY_NAME[name], "accumulated")
    assert verdict is Verdict.REFUSED and reason in detail and "loss_count" in detail


def test_with_a_count_a_mixture_is_balanced_in_each_part_of_the_batch():
    def in_threes(model, batch):
        starts = range(0, len(batch["labels"]), 3)
        parts = [{name: value[at : at + 3] for name, value in batch.items()} for at in starts]
        return sum(own_loss(model, part) * num_labels(part) for part in parts) / num_labels(batch)

    case = replace(counting(BY_NAME[BALANCED], num_labels), plain_loss=in_threes)
    verdict, detail = outcome(case, "accumulated")
    assert verdict is Verdict.EXACT, detail


def test_a_wrong_count_shows_even_where_the_weights_hardly_move():
    case = counting(BY_NAME["Prompt tuning"], lambda batch: len(batch["labels"]))
    verdict, detail = outcome(case, "accumulated")
    assert verdict is Verdict.WRONG and "is off by" in detail


def test_a_family_without_its_library_has_not_passed():
    case = replace(BY_NAME["ResNet"], libraries=("timm", "no_such_library"))
    results = {case.name: dict(run(case, EXPERIMENTS))}
    assert as_table([case], results).endswith("| timm |  | ResNet: not run |")
    assert not has_passed(results)
    assert has_passed({case.name: {"fsdp": Outcome(Verdict.EXACT)}})


def test_the_manual_has_each_model():
    page = (ROOT / "docs/models.md").read_text()
    assert [case.name for case in CASES if case.name not in page] == []
