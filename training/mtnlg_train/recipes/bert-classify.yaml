# BERT's fine-tuning on GLUE (arXiv 1810.04805), also for your own TSV, CSV or JSON Lines.
# Supply the files: mtnlg-train bert-classify data=MRPC/train.tsv validation_data=MRPC/dev.tsv
# For scores, as in STS-B, add task=regress.
model: google-bert/bert-base-uncased
task: classify
context: 128

epochs: 3
batch: 32
micro_batch: 16
lr: 3e-5
decay: linear
min_lr: 0
betas: [0.9, 0.999]
eps: 1e-6
weight_decay: 0.01
dropout: 0.1
attention_dropout: 0.1
keep: 2
