# Megatron-LM's GPT-2 of 1.2 billion parameters (arXiv 1909.08053).
# Supply the text as data=...
model: megatron-1.2b
tokenizer: openai-community/gpt2
tp: 1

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
micro_batch: 8  # For 80 GB. On a smaller card, add recompute=full.
save_every: 2000
keep: 5
validate_every: 1000
validation_samples: 512
