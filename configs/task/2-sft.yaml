algo: sft
model: runs/task/pretrain/model
steps: 220
batch-size: 32
lr: 7e-4
warmup: 10
out: runs/task/sft
