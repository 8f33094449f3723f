# Megatron-LM's GPT-2 of 8.3 billion parameters (arXiv 1909.08053).
# Supply the text as data=...
model: megatron-8.3b  # 32 heads. The paper's accuracy runs had 24: model=megatron-8.3b-24-heads.
tokenizer: openai-community/gpt2
tp: 8

steps: 300000
batch: 512
lr: 1.5e-4
warmup_steps: 3000
min_lr: 1e-5
decay_steps: 300000
weight_decay: 0.01
gradient_clipping: 1
dropout: 0.1
attention_dropout: 0.1

# Our choices.
betas: [0.9, 0.999]
micro_batch: 8
recompute: full
save_every: 2000
keep: 5
validate_every: 1000
validation_samples: 512
