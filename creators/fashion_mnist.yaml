# distrain tune creators/fashion_mnist.yaml --set data_dir=/path/to/the/idx/files
creators: fashion_mnist.py
config: {lr: 1e-3, dropout: 0.0, width: 256, "*batch_size": 128}
space:
  lr: {sample_fn: loguniform, low: 1e-4, high: 1e-2}
  dropout: {low: 0.0, high: 0.4}
  width: [128, 256]
scheduler: asha
metric: val_accuracy
mode: max
samples: 4
epochs: 9
