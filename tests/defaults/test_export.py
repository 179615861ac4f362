"""An exported folder has the tokenizer or processor that its model was trained with."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from distrain import CheckpointError, TorchTrainer
from distrain.sweeps.run import commands, for_each
from tests.defaults.support import TWO, linear, regression

TEXT, IDS = "a fine film", [2, 5, 6, 8, 3]
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
ROWS = [{"input_ids": torch.tensor(IDS), "labels": 1}] * 2


@pytest.fixture
def tokenizer(tmp_path_factory):
    from transformers import BertTokenizer

    folder = tmp_path_factory.mktemp("words")
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a fine dull film"
    (folder / "vocab.txt").write_text(words.replace(" ", "\n"))
    return BertTokenizer.from_pretrained(folder)


def bert(config):
    from transformers import BertConfig, BertForSequenceClassification

    return BertForSequenceClassification(BertConfig(vocab_size=9, **SIZES))


def parts(collate=None, model_creator=bert):
    return regression(
        model_creator=model_creator,
        data_creator=lambda config: (DataLoader(ROWS, 2, collate_fn=collate),) * 2,
        loss_creator=None,
    )


def export(folder, keywords):
    with TorchTrainer(**keywords) as trainer:
        return trainer.export(folder)


def ids_by(folder, text=TEXT):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)(text).input_ids


def padded(rows, tokenizer):
    return tokenizer.pad(rows, return_tensors="pt")


@pytest.mark.parametrize("style", ["collator", "closure", "partial", "method"])
def test_the_collators_tokenizer_is_exported(tokenizer, tmp_path, style):
    from transformers import DataCollatorWithPadding

    collate = {
        "collator": DataCollatorWithPadding(tokenizer),
        "closure": lambda rows: padded(rows, tokenizer),
        "partial": partial(padded, tokenizer=tokenizer),
        "method": partial(tokenizer.pad, return_tensors="pt"),
    }[style]
    assert ids_by(export(tmp_path, parts(collate))) == IDS


@pytest.mark.slow
def test_the_tokenizer_comes_from_a_worker_of_a_sharded_model(tokenizer, tmp_path):
    keywords = parts(partial(padded, tokenizer=tokenizer)) | TWO | {"strategy": "fsdp"}
    assert ids_by(export(tmp_path, keywords)) == IDS


def test_else_the_base_models_is_exported_unless_the_folder_has_one(tokenizer, tmp_path):
    base = tmp_path / "base"
    bert({}).save_pretrained(base), tokenizer.save_pretrained(base)
    keywords = parts(model_creator=lambda config: type(bert({})).from_pretrained(base))
    assert ids_by(export(tmp_path / "new", keywords)) == IDS

    tokenizer.add_tokens(["good"])
    tokenizer.save_pretrained(tmp_path / "own")
    assert ids_by(export(tmp_path / "own", keywords), "good") == [2, 9, 3]


def test_with_none_to_be_found_no_tokenizer_loads_until_one_is_saved(tokenizer, tmp_path):
    export(tmp_path, parts())
    with pytest.raises(ValueError, match="tokenizer"):
        ids_by(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert ids_by(tmp_path) == IDS


def test_a_data_sets_feature_extractor_is_exported(tmp_path):
    from transformers import AutoFeatureExtractor, Wav2Vec2FeatureExtractor

    class Sounds(torch.utils.data.TensorDataset):
        def __init__(self):
            super().__init__(torch.ones(4, 4), torch.ones(4, 1))
            self.extractor = Wav2Vec2FeatureExtractor(sampling_rate=8000)

    export(tmp_path, regression(data_creator=lambda config: DataLoader(Sounds(), 2)))
    assert AutoFeatureExtractor.from_pretrained(tmp_path).sampling_rate == 8000


def test_a_sweeps_best_model_has_its_tokenizer(tokenizer, tmp_path, monkeypatch):
    entries = {"creators": parts(partial(padded, tokenizer=tokenizer)), "epochs": 1}
    plan = commands.Plan(for_each.load(None, entries), "train", tmp_path, False, False)
    commands.train(plan, None, None, pytest.fail)
    assert ids_by(tmp_path / "best/pretrained") == IDS


def test_a_tensor_that_safetensors_cannot_hold_is_refused(tmp_path):
    def make_model(config):
        model = linear(config)
        model.register_buffer("phases", torch.ones(2, dtype=torch.complex128))
        return model

    with pytest.raises(CheckpointError, match=r"`phases`.*torch\.save"):
        export(tmp_path, regression(model_creator=make_model))
    assert not list(tmp_path.iterdir())
