algo: dpo
model: runs/task/sft/model
steps: 40
batch-size: 16
lr: 2e-5
out: runs/task/dpo
