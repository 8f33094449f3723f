# BERT's fine-tuning on SQuAD 1.1 (arXiv 1810.04805).
# Supply the files: mtnlg-train bert-squad data=train-v1.1.json validation_data=dev-v1.1.json
model: google-bert/bert-base-uncased
task: span
context: 384

epochs: 2
batch: 32
micro_batch: 8
lr: 5e-5
decay: linear
min_lr: 0
betas: [0.9, 0.999]
eps: 1e-6
weight_decay: 0.01
dropout: 0.1
attention_dropout: 0.1
validate_every: 1000
keep: 2
