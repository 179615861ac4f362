# distrain tune creators/digits.yaml
creators: digits.py
config: {lr: 0.1, dropout: 0.0, width: 64}
space:
  lr: {sample_fn: loguniform, low: 1e-4, high: 1e-1}
  dropout: {sample_fn: choice, opts: [0.0, 0.1, 0.2, 0.3]}
trainer: {num_workers: 2, use_gpu: false}  # or each trial would need two GPUs
scheduler: pbt
metric: val_accuracy
mode: max
samples: 4
epochs: 12
seed: 0
