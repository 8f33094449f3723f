# Fine-tunes a pretrained model on chats, or on prompts and replies.
# Supply both: mtnlg-train chat model=HuggingFaceTB/SmolLM2-135M-Instruct data=chats.jsonl
# The context, the batch and the learning rate are fine-tuning's defaults: see docs/finetuning.md.
epochs: 1
keep: 2
