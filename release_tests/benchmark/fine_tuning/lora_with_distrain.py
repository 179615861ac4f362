"""A LoRA job with validation, perplexity and export. Arguments: MODEL TEXT_FILE FOLDER."""

# mypy: ignore-errors
# (torch's annotations refuse a list as a data set, which DataLoader takes.)

import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from torch.optim import AdamW
from torch.optim.lr_scheduler import PolynomialLR
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from distrain import TorchTrainer

name, file, folder = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
rows = [tokenizer(line, truncation=True) for line in Path(file).read_text().splitlines()]
pad = DataCollatorForLanguageModeling(tokenizer, mlm=False)
lora = LoraConfig(task_type="CAUSAL_LM", r=8)
train = DataLoader(rows[16:], batch_size=8, shuffle=True, collate_fn=pad)

trainer = TorchTrainer(
    model_creator=lambda config: get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora),
    data_creator=lambda config: (train, DataLoader(rows[:16], batch_size=8, collate_fn=pad)),
    optimizer_creator=AdamW,
    scheduler_creator=lambda opt, _, updates_per_epoch: PolynomialLR(opt, 2 * updates_per_epoch),
    config={"lr": 2e-4, "weight_decay": 0},
    clip_grad_norm=1.0,
)
print("perplexity", trainer.fit(2, run_dir=folder)[-1]["val_perplexity"])
trainer.export(f"{folder}/adapter")
