"""The DCGAN, the language model and the LoRA classifier, on two workers."""

import math
import textwrap

import pytest
import torch

from creators import keywords_of, language_model, lora_classifier
from distrain import BATCH_SIZE
from tests.parts import SEED, assert_same
from tests.test_fitting import board_of

TEXT_FILE = textwrap.__file__  # mostly prose


def test_the_dcgan_trains_both_models_in_fp16_and_logs_its_pictures(
    make_trainer, fashion_dir, tmp_path
):
    config = {"data_dir": fashion_dir, "num_images": 160, "width": 4, BATCH_SIZE: 16}
    trainer = make_trainer(**keywords_of("dcgan"), loss_creator=None, config=config, num_workers=2)
    before = trainer.get_model()
    first, second = trainer.fit(2, run_dir=tmp_path)
    assert second["discriminator_loss"] < first["discriminator_loss"]
    assert trainer.state_dict()["amp"]["scale"] > 1
    assert_same(*trainer.apply_all_operators(lambda o: [m.state_dict() for m in o.models]))
    for old, new in zip(before, trainer.get_model(), strict=True):
        assert not torch.equal(old[0].weight, new[0].weight)
    assert len(board_of(tmp_path).Images("samples")) == 2


@pytest.fixture(scope="module")
def tiny_gpt(tmp_path_factory):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("tiny gpt")
    letters = tokenizers.models.BPE({chr(code): code for code in range(128)}, [], unk_token="?")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    tokenizer.save_pretrained(folder)
    torch.manual_seed(SEED)
    shape = transformers.GPT2Config(vocab_size=128, n_positions=64, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(shape).half().save_pretrained(folder)
    return str(folder)


def test_the_fine_tune_follows_a_plain_loop_on_one_worker_and_on_two(make_trainer, tiny_gpt):
    config = {
        "model": tiny_gpt,
        "text_file": TEXT_FILE,
        "dropout": 0.0,
        "lr": 0.01,
        BATCH_SIZE: 5,
    }
    one, two = (
        make_trainer(
            **keywords_of("language_model"), loss_creator=None, config=config, num_workers=n
        )
        for n in (1, 2)
    )
    halves = two.apply_all_operators(lambda operator: list(operator.train_loader)[:12])
    batches = [
        [row[row >= 0].tolist() for half in pair for row in half["labels"]]
        for pair in zip(*halves, strict=True)
    ]
    (updates_per_epoch,) = one.apply_all_operators(lambda operator: operator.updates_per_epoch)
    model, expected = language_model.model_creator(config).train(), []
    optimizer = language_model.optimizer_creator(model, config)
    scheduler = language_model.scheduler_creator(optimizer, config, updates_per_epoch)
    for pair in zip(batches[::2], batches[1::2], strict=True):
        (loss := model(**language_model.pad(pair[0] + pair[1])).loss).backward()
        expected.append(loss.item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()

    assert expected[-1] < expected[0] - 0.1
    for trainer in (one, two):
        curve = [trainer.train(num_steps=1)["train_loss"] for _ in expected]
        assert curve == pytest.approx(expected, abs=1e-5)
    scores = [trainer.validate() for trainer in (one, two)]
    for each in scores:  # in the loss's unit, for which the tolerance is meant
        each["val_perplexity"] = math.log(each["val_perplexity"])
    assert scores[1] == pytest.approx(scores[0], abs=1e-5)
    assert "val_accuracy" not in one.validate()


def test_a_metric_gets_a_causal_models_logits_lined_up_with_its_labels(make_trainer, tiny_gpt):
    from torchmetrics.text import Perplexity

    trainer = make_trainer(
        **keywords_of("language_model"),
        metrics_creator=lambda _: {"perplexity": Perplexity(ignore_index=-100)},
        config={"model": tiny_gpt, "text_file": TEXT_FILE},
    )
    scores = trainer.validate(num_steps=1)
    assert math.log(scores["val_perplexity"]) == pytest.approx(scores["val_loss"], abs=1e-5)


def test_a_causal_model_predicts_without_its_cache_and_is_scored_by_token(make_trainer, tiny_gpt):
    from torchmetrics.classification import MulticlassAccuracy

    config = {"model": tiny_gpt, "text_file": TEXT_FILE}
    trainer = make_trainer(
        **keywords_of("language_model"),
        metrics_creator=lambda _: {
            "hits": MulticlassAccuracy(128, average="micro", ignore_index=-100)
        },
        config=config,
    )
    batch = next(iter(language_model.data_creator(config)[1]))
    logits, labels = trainer.get_model().eval()(**batch).logits, batch["labels"][:, 1:]
    assert_same(trainer.predict([batch]).logits, logits, 1e-5)
    assert_same(
        trainer.predict([{"input_ids": batch["input_ids"][:1, :3]}]).logits, logits[:1, :3], 1e-5
    )
    trainer.train()
    hits = trainer.get_model().eval()(**batch).logits[:, :-1].argmax(2) == labels
    expected = (hits.sum() / (labels != -100).sum()).item()
    assert trainer.validate(data=[batch])["val_hits"] == pytest.approx(expected)


def test_the_lora_classifier_saves_its_adapter_and_exports_what_it_predicts_with(
    make_trainer, tiny_bert, tmp_path
):
    from peft import AutoPeftModelForSequenceClassification

    rows = [f"{'ab'[n % 3 > 0] * (3 + n % 7)},{'xy'[n % 3 > 0]}" for n in range(100)]
    (tmp_path / "texts.csv").write_text("\n".join(["text,label", *rows]))
    config = {"model": tiny_bert, "csv_file": tmp_path / "texts.csv", "lr": 0.02, "epochs": 4}
    keywords = keywords_of("lora_classifier")
    trainer = make_trainer(**keywords, loss_creator=None, config=config, num_workers=2)
    history = trainer.fit(4, run_dir=tmp_path / "run")
    assert history[-1]["val_loss"] < history[0]["val_loss"]
    assert trainer.apply_all_operators(lambda o: o.optimizer.param_groups[0]["lr"]) == [0, 0]
    (saved,) = torch.load(tmp_path / "run/last.pt")["models"]
    assert saved and all("lora" in name or "modules_to_save" in name for name in saved)

    # Another seed draws another head, of which peft keeps a frozen copy.
    resumed = make_trainer(**keywords, loss_creator=None, config=config, seed=SEED + 1)
    resumed.load(tmp_path / "run/last.pt")
    assert_same(resumed.get_model().state_dict(), trainer.get_model().state_dict())

    exported = AutoPeftModelForSequenceClassification.from_pretrained(
        trainer.export(tmp_path / "adapter")
    )
    expected = [exported(**batch).logits for batch in lora_classifier.test_data(config)]
    assert_same(trainer.predict(lora_classifier.test_data).logits, torch.cat(expected), 1e-5)
