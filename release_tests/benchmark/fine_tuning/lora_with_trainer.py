"""A LoRA job with validation, perplexity and export. Arguments: MODEL TEXT_FILE FOLDER."""

import math
import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

name, file, folder = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
rows = [tokenizer(line, truncation=True) for line in Path(file).read_text().splitlines()]
pad = DataCollatorForLanguageModeling(tokenizer, mlm=False)
lora = LoraConfig(task_type="CAUSAL_LM", r=8)

trainer = Trainer(
    model=get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora),
    args=TrainingArguments(folder, num_train_epochs=2, learning_rate=2e-4, eval_strategy="epoch"),
    data_collator=pad,
    train_dataset=rows[16:],
    eval_dataset=rows[:16],
)
trainer.train()
print("perplexity", math.exp(trainer.evaluate()["eval_loss"]))
trainer.save_model(f"{folder}/adapter")
