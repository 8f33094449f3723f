# Megatron-Turing NLG 530B (arXiv 2201.11990). One replica takes 280 GPUs of 80 GB; dp=8, 10 and 12 were timed.
# Supply the text as data=..., with a weight for each source: docs/data.md lists the paper's blend.
# The figures come from public notes on the paper. Those marked unconfirmed are the least certain.
model: mt-nlg-530b  # Its vocabulary of 50,257 is unconfirmed.
tokenizer: openai-community/gpt2
tp: 8
pp: 35
precision: bf16

tokens: 270e9
batch: 1920
batch_ramp: {start: 32, step: 32, tokens: 12e9}
lr: 5e-5
warmup_tokens: 1e9
min_lr: 5e-6  # Unconfirmed.
decay_tokens: 340e9  # Unconfirmed.
betas: [0.9, 0.95]
eps: 1e-8  # Unconfirmed.
weight_decay: 0.1
gradient_clipping: 1

# Our choices, as is the absence of dropout.
micro_batch: 1
recompute: full
sequence_parallel: true  # Or all eight tensor ranks would send the same activations to the next stage.
save_every: 100
keep: 5
validate_every: 500
validation_samples: 1920
