creators: mlp.py
space:
  lr: loguniform(1e-3, 1e-1)
  momentum: uniform(0.5, 0.95)
trainer: {use_gpu: false}
scheduler: pbt
metric: val_accuracy
samples: 8
epochs: 8
seed: 0
