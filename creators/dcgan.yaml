# distrain tune creators/dcgan.yaml
# A GAN has no validation loss. The generator's loss tells only which trials have not collapsed.
creators: dcgan.py
config: {lr: 1e-3, width: 16, num_images: 4000}
space:
  lr: [2e-4, 5e-4, 1e-3, 2e-3]
trainer: {precision: fp32}  # fp16, the module's choice, is faster only on a GPU
metric: generator_loss
mode: min
epochs: 3
