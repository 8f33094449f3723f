# Turing-NLG 17B (Microsoft's announcement, and arXiv 1910.02054). It was trained with ZeRO on 256 V100s: dp=64.
# Supply the text as data=...
model: turing-nlg-17b  # Its context of 1,024 is unconfirmed.
tokenizer: openai-community/gpt2  # Our choice.
tp: 4  # Unconfirmed.

steps: 300000
batch: 512
lr: 1.5e-4
warmup_steps: 3200  # Unconfirmed.
decay_steps: 300000  # The cosine is unconfirmed.

# Our choices. The floor, the decay, the clipping and the dropout are those of Megatron's GPT-2 models.
min_lr: 1e-5
weight_decay: 0.01
gradient_clipping: 1
dropout: 0.1
attention_dropout: 0.1
betas: [0.9, 0.999]
zero: 1
micro_batch: 4
recompute: full
save_every: 2000
keep: 5
validate_every: 1000
validation_samples: 512
