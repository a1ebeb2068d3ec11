algo: grpo
model: runs/task/dpo/model
steps: 60
batch-size: 16
lr: 1e-4
out: runs/task/grpo
