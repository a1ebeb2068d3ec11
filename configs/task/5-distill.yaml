# A fresh student, a fifth of the teacher's size.
algo: distill
shape: {hidden_size: 64, intermediate_size: 192, num_hidden_layers: 2}
tokenizer: runs/task/tokenizer
teacher: runs/task/grpo/model
steps: 400
batch-size: 32
lr: 3e-3
warmup: 20
out: runs/task/distill
