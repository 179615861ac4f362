# distrain tune creators/language_model.yaml --set text_file=/path/to/your.txt
creators: language_model.py
config: {text_file: ../docs/architecture.md, lr: 5e-5, warmup_steps: 10}
space:
  lr: {sample_fn: loguniform, low: 1e-5, high: 5e-4}
  warmup_steps: {sample_fn: randint, low: 1, high: 20}
scheduler: median
metric: val_loss
mode: min
samples: 4
epochs: 3
