# A BERT that learns from a few books in a few minutes on one core. All the settings are our choices.
# Supply the text: mtnlg-train bert-tiny data=books.txt
model: {family: bert, layers: 2, hidden: 128, heads: 4, ffn: 256, context: 32, post_norm: false}
tokenizer: {train: 2000}
mask_fraction: 0.3  # Twice the usual signal from each pass.

steps: 1200
batch: 64
micro_batch: 64
optimizer: lamb
lr: 1e-2
decay: linear
min_lr: 0
betas: [0.9, 0.98]
eps: 1e-6
weight_decay: 0.01
validate_every: 200
validation_fraction: 0.02
validation_samples: 1024
