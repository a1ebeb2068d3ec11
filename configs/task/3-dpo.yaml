algo: dpo
model: runs/task/sft/model
steps: 40
batch-size: 16
out: runs/task/dpo
