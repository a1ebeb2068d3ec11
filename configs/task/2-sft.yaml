# Short on purpose, so that the next stages have something left to teach.
algo: sft
model: runs/task/pretrain/model
steps: 20
batch-size: 16
lr: 1e-3
out: runs/task/sft
