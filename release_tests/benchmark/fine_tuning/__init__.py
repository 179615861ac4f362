"""Fine-tuning a language model, beside Hugging Face's Trainer."""
