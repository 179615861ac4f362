# Two configs on three data sets: distrain tune release_tests/tuning/tables.yaml
creators: tables.py
for_each:
  config: [linear.yaml, deep.yaml]
  dataset: [iris, wine, breast_cancer]
space:
  lr: loguniform(1e-4, 1e-1)
  weight_decay: loguniform(1e-4, 1)
scheduler: asha
searcher: optuna
columns: [val_accuracy]
samples: 6
steps: 100
validate_every: 20
seed: 0
