algo: sft
model: runs/task/pretrain/model
steps: 220
batch-size: 32
base-lr: 6e-4 # far above the default, since this model has almost all still to learn
warmup: 10
out: runs/task/sft
