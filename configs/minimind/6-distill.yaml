algo: distill
model: runs/minimind/student/model
teacher: runs/minimind/grpo/model
data: dataset/sft.jsonl
batch-size: 32
lr: 5e-6
warmup: 0
out: runs/minimind/distill
