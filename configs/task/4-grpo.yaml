algo: grpo
model: runs/task/dpo/model
steps: 60
batch-size: 16
out: runs/task/grpo
