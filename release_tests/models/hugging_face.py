"""Models of transformers, and peft's adapters on them, built tiny from their configs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from release_tests.models import samples
from release_tests.models.case import Case
from release_tests.models.samples import IMAGE_SIZE, NUM_CLASSES, VOCABULARY

Options = dict[str, Any]

LAYERS: Options = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS: Options = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = LAYERS | TOKENS | {"intermediate_size": 24}
DECODER = ENCODER | {"num_key_value_heads": 1, "head_dim": 8}
CLASSES: Options = {"num_labels": NUM_CLASSES}
T5 = TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
BART = TOKENS | {"d_model": 16, "decoder_start_token_id": 1}
BART |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 24))
}
WAVES = ENCODER | {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 8)}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WAVES |= {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
VIT = LAYERS | {"intermediate_size": 24, "image_size": IMAGE_SIZE, "patch_size": 16}
TOWERS: Options = {"text_config": ENCODER, "vision_config": VIT}


def build(name: str, options: Options) -> nn.Module:
    import transformers

    model_class = getattr(transformers, name)
    model: nn.Module = model_class(model_class.config_class(**options))
    return model


def adapt(base: Callable[[], Any], name: str, options: Options) -> nn.Module:
    import peft

    model: nn.Module = peft.get_peft_model(base(), getattr(peft, name)(**options))
    return model


def case(kind: str, name: str, draw: Callable[[], Any], options: Options, **more: Any) -> Case:
    """A name is a class's, and may go on with a remark."""
    make = partial(build, name.split()[0], options | more)
    return Case(kind, name, ("transformers",), make, draw)


def language_models() -> Iterator[Case]:
    causal = partial(case, "Causal language models", draw=samples.completion)
    yield causal("GPT2LMHeadModel", options=LAYERS | TOKENS)
    yield causal("LlamaForCausalLM", options=DECODER)
    yield causal("Qwen3ForCausalLM", options=DECODER, tie_word_embeddings=True)
    yield causal("Gemma3ForCausalLM", options=DECODER, sliding_window=4)
    yield causal("OPTForCausalLM", options=LAYERS | TOKENS, ffn_dim=24)
    yield causal("MambaForCausalLM", options=TOKENS, hidden_size=16, num_hidden_layers=2)

    masked = partial(case, "Masked language models")
    yield masked("BertForMaskedLM", samples.masked_text, ENCODER)
    yield masked("ModernBertForMaskedLM", samples.masked_text, ENCODER)
    albert = masked("AlbertForMaskedLM", samples.masked_text, ENCODER, embedding_size=8)
    yield replace(albert, keywords={"block_classes": ["AlbertLayer"]})  # one block, run many times
    yield masked("ElectraForPreTraining", samples.replaced_tokens, ENCODER, embedding_size=8)
    yield masked("BertForPreTraining", samples.masked_pair, ENCODER)

    translating = partial(case, "Sequence to sequence", draw=samples.translation)
    yield translating("T5ForConditionalGeneration", options=T5)
    yield translating("BartForConditionalGeneration", options=BART)
    yield translating("MarianMTModel", options=BART)


def classifiers() -> Iterator[Case]:
    whole = partial(case, "Sequence classification")
    yield whole("BertForSequenceClassification", samples.classified_text, ENCODER | CLASSES)
    yield whole("LlamaForSequenceClassification", samples.classified_text, DECODER | CLASSES)
    yield whole("DistilBertForSequenceClassification", samples.scored_text, ENCODER, num_labels=1)
    yield whole("RobertaForSequenceClassification", samples.text_with_topics, ENCODER | CLASSES)
    deberta = ENCODER | CLASSES | {"pooler_hidden_size": 16, "relative_attention": True}
    yield whole("DebertaV2ForSequenceClassification", samples.classified_text, deberta)
    yield whole("BertForMultipleChoice", samples.choices, ENCODER)

    tagging = partial(case, "Token classification", draw=samples.tagged_text)
    yield tagging("BertForTokenClassification", options=ENCODER | CLASSES)
    yield tagging("XLMRobertaForTokenClassification", options=ENCODER | CLASSES)

    answering = partial(case, "Question answering", draw=samples.question)
    yield answering("BertForQuestionAnswering", options=ENCODER)
    yield answering("T5ForQuestionAnswering", options=T5)


def speech_models() -> Iterator[Case]:
    speech = partial(case, "Speech")
    whisper = BART | {"num_mel_bins": 8, "max_source_positions": 10}
    yield speech("WhisperForConditionalGeneration", samples.spectrogram, whisper)
    yield replace(speech("Wav2Vec2ForCTC", samples.transcribed_waveform, WAVES), is_sum=True)
    yield speech("WavLMForCTC", samples.transcribed_waveform, WAVES, ctc_loss_reduction="mean")
    yield speech("HubertForSequenceClassification", samples.classified_waveform, WAVES | CLASSES)
    ast = VIT | CLASSES | {"num_mel_bins": 16, "max_length": 32}
    yield speech("ASTForAudioClassification", samples.classified_spectrogram, ast)


def vision_models() -> Iterator[Case]:
    vision = partial(case, "Vision")
    stages = CLASSES | {"depths": [2, 2], "hidden_sizes": [8, 16]}
    yield vision("ViTForImageClassification", samples.classified_image, VIT | CLASSES)
    yield vision("ConvNextForImageClassification", samples.classified_image, stages, num_stages=2)
    segformer = stages | {"num_encoder_blocks": 2, "decoder_hidden_size": 8}
    yield vision("SegformerForSemanticSegmentation", samples.segmented_image, segformer)
    decoder = {f"decoder_{name}": size for name, size in LAYERS.items()}
    mae = VIT | decoder | {"decoder_intermediate_size": 24, "mask_ratio": 0.5}
    yield vision("ViTMAEForPreTraining", samples.image_to_restore, mae)
    yolos = VIT | CLASSES | {"image_size": [IMAGE_SIZE] * 2, "num_detection_tokens": 5}
    yield vision("YolosForObjectDetection", samples.image_with_boxes, yolos)
    llava = {
        "text_config": DECODER | {"model_type": "llama"},
        "vision_config": VIT | {"model_type": "clip_vision_model"},
        "image_token_index": samples.IMAGE_TOKEN,
    }
    yield vision("LlavaForConditionalGeneration", samples.chat_about_an_image, llava)


def mixtures() -> Iterator[Case]:
    mixture = partial(case, "Mixtures of experts")
    mixtral = DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}
    yield mixture("MixtralForCausalLM", samples.completion, mixtral)
    balanced = mixtral | {"output_router_logits": True, "router_aux_loss_coef": 0.02}
    yield mixture("MixtralForCausalLM with its balancing loss", samples.completion, balanced)
    qwen = DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    yield mixture("Qwen3MoeForCausalLM", samples.completion, qwen)
    switch = T5 | {"num_decoder_layers": 2, "num_experts": 4}
    switch |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    yield mixture("SwitchTransformersForConditionalGeneration", samples.translation, switch)


def contrastive_models() -> Iterator[Case]:
    contrastive = partial(case, "Contrastive models", draw=samples.captioned_image)
    yield contrastive("CLIPModel", options=TOWERS, projection_dim=8)
    yield contrastive("SiglipModel", options=TOWERS)


def adapters() -> Iterator[Case]:
    bases = {each.name: each for each in (*language_models(), *classifiers())}

    def adapter(name: str, base: str, config: str, task: str, **options: Any) -> Case:
        make = partial(adapt, bases[base].build, config, options | {"task_type": task})
        return Case("peft", name, ("transformers", "peft"), make, bases[base].draw_sample)

    llama, bert = "LlamaForCausalLM", "BertForSequenceClassification"
    yield adapter("LoRA", llama, "LoraConfig", "CAUSAL_LM", r=3, lora_dropout=0.1)
    yield adapter("LoRA on a classifier", bert, "LoraConfig", "SEQ_CLS", r=3)
    yield adapter("DoRA", llama, "LoraConfig", "CAUSAL_LM", r=3, use_dora=True)
    yield adapter("IA3", "T5ForConditionalGeneration", "IA3Config", "SEQ_2_SEQ_LM")
    yield adapter("Prompt tuning", llama, "PromptTuningConfig", "CAUSAL_LM", num_virtual_tokens=3)
    yield adapter("Prefix tuning", llama, "PrefixTuningConfig", "CAUSAL_LM", num_virtual_tokens=3)


def cases() -> Iterator[Case]:
    for kind in (language_models, classifiers, speech_models, vision_models, mixtures):
        yield from kind()
    yield from contrastive_models()
    yield from adapters()
