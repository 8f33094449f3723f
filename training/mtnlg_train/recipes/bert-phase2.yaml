# The second phase: long sequences, from the newest checkpoint of the first, with a new optimizer.
# Supply the same text: mtnlg-train bert-phase2 --dp 8 data=corpus.jsonl
model: runs/bert-phase1
context: 512

steps: 1563
batch: 32768
optimizer: lamb
lr: 4e-3
warmup_steps: 200
weight_decay: 0.01
betas: [0.9, 0.999]
eps: 1e-6
dropout: 0.1
attention_dropout: 0.1

# Our choices.
decay: linear
min_lr: 0
precision: bf16
micro_batch: 16
save_every: 200
keep: 3
validation_samples: 1024
