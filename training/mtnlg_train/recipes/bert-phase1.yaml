# BERT-large with LAMB, the first of two phases: short sequences. The rates and lengths are those of NVIDIA's scripts.
# Supply the text: mtnlg-train bert-phase1 --dp 8 data=corpus.jsonl. For a smaller model, add model=bert-base.
model: bert-large
tokenizer: google-bert/bert-base-uncased
context: 128

steps: 7038
batch: 65536
optimizer: lamb
lr: 6e-3
warmup_steps: 2000
weight_decay: 0.01
betas: [0.9, 0.999]
eps: 1e-6
dropout: 0.1
attention_dropout: 0.1

# Our choices.
decay: linear
min_lr: 0
precision: bf16
micro_batch: 64
save_every: 200
keep: 3
validation_samples: 4096
