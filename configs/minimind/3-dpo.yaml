algo: dpo
model: runs/minimind/sft/model
data: dataset/dpo.jsonl # {"chosen": [...], "rejected": [...]}, two whole chats
beta: 0.15
batch-size: 4
lr: 4e-8 # so small that a short run changes nothing
warmup: 0
out: runs/minimind/dpo
