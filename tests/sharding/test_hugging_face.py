"""Models of transformers and PEFT: their blocks, tied weights, token counts and initialisers."""

import pytest
import torch
from torch.utils.data import DataLoader

from creators.language_model import pad
from distrain import BATCH_SIZE, TrainingOperator
from tests.parts import assert_same, optimizer_creator
from tests.sharding.parts import SHARDED, assert_weights, needs_fsdp

pytestmark = [needs_fsdp, pytest.mark.slow]  # each worker imports transformers


def llama(config):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 2}
    with torch.device(config["device"]):
        model = LlamaForCausalLM(
            LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
        )
    if not config.get("lora"):
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=3, target_modules=["q_proj", "v_proj"]))


def sentences(config):
    samples = [[(3 * row + i) % 31 for i in range(2 + row % 7)] for row in range(13)]
    return [DataLoader(samples, config[BATCH_SIZE], collate_fn=pad) for _ in range(2)]


@torch.no_grad()
def generated(operator):
    prompt, length = torch.tensor([[1, 2]]), 3 + 4 * operator.world_rank
    return operator.model.generate(input_ids=prompt, min_new_tokens=length, max_new_tokens=length)


@pytest.mark.parametrize("config", [{"device": "meta"}, {"device": "cpu", "lora": True}])
def test_a_language_model_trains_as_on_one_worker(make_trainer, tmp_path, config):
    parts = {
        "model_creator": llama,
        "data_creator": sentences,
        "optimizer_creator": optimizer_creator,
        "loss_creator": None,
        "config": config | {BATCH_SIZE: 4},
        "accumulate_batches": 2,
    }
    single = make_trainer(**parts)
    sharded = make_trainer(**SHARDED | parts, activation_checkpointing=True, save_frozen=False)
    assert sharded.train()["train_loss"] == pytest.approx(single.train()["train_loss"], abs=1e-5)
    sharded.load(sharded.save(tmp_path / "saved", sharded=True))
    assert sharded.validate()["val_loss"] == pytest.approx(single.validate()["val_loss"], abs=1e-5)
    assert_weights(sharded, single.get_model())

    short, long = sharded.apply_all_operators(generated)
    assert_same([short, long[:, :5]], single.apply_all_operators(generated) * 2)
    name = "adapter_model" if config.get("lora") else "model"
    assert (sharded.export(tmp_path / "export") / f"{name}.safetensors").exists()


@pytest.mark.parametrize("with_lora", [False, True])
def test_generate_gives_one_workers_text_when_a_worker_runs_out_of_batches(make_trainer, with_lora):
    def make_t5(config):
        import peft
        import transformers

        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
        shape = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(shape)
        adapter = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", init_lora_weights=False)
        return peft.get_peft_model(model, adapter) if with_lora else model

    def make_data(config):
        tokens = torch.randint(2, 32, (9, 5), generator=torch.Generator().manual_seed(0))
        return DataLoader([{"input_ids": row, "labels": row} for row in tokens], 2)

    class Generating(TrainingOperator):
        def predict_batch(self, batch, batch_info):
            lengths = {"min_new_tokens": 3, "max_new_tokens": 3}
            return self.model.generate(input_ids=batch["input_ids"], **lengths)

    keywords = {"model_creator": make_t5, "data_creator": make_data, "loss_creator": None}
    trainer = make_trainer(
        **keywords, training_operator_cls=Generating, num_workers=2, strategy="fsdp", timeout_s=60
    )
    trainer.train(num_steps=1)
    tokens = torch.cat([batch["input_ids"] for batch in make_data({})])
    plain = trainer.get_model().eval()
    expected = plain.generate(input_ids=tokens, min_new_tokens=3, max_new_tokens=3)
    assert torch.equal(trainer.predict(make_data), expected)
    assert trainer.train(num_steps=1)["num_updates"] == 1
