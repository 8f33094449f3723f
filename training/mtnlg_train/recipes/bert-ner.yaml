# BERT's fine-tuning for named entities (arXiv 1810.04805), on CoNLL's columns, words with tags, or character spans.
# Supply the files: mtnlg-train bert-ner data=train.jsonl validation_data=validation.jsonl
model: google-bert/bert-base-cased
task: tag
context: 256

epochs: 3
batch: 32
micro_batch: 16
lr: 5e-5
decay: linear
min_lr: 0
betas: [0.9, 0.999]
eps: 1e-6
weight_decay: 0.01
dropout: 0.1
attention_dropout: 0.1
keep: 2
