# distrain tune creators/lora_classifier.yaml --set csv_file=/path/to/your.csv
creators: lora_classifier.py
config: {csv_file: texts.csv, lr: 2e-3, rank: 8}
space:
  lr: {sample_fn: loguniform, low: 1e-4, high: 1e-2}
  rank: [4, 8, 16]
scheduler: asha
metric: val_accuracy
samples: 6
epochs: 3
