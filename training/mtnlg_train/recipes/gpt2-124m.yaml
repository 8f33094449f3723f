# GPT-2's smallest shape from scratch: about 10 billion tokens, half a million a step.
# Only the shape is GPT-2's; the other settings are our choices.
# Supply the text: mtnlg-train gpt2-124m --dp 8 data=corpus.jsonl
model: gpt2-124m
tokenizer: openai-community/gpt2
steps: 20000
batch: 512
micro_batch: 4
lr: 6e-4
precision: bf16
save_every: 1000
validate_every: 250
validation_samples: 512
