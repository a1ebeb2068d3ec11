# A fresh student, a third of the teacher's size.
algo: distill
shape: {hidden_size: 96, intermediate_size: 192, num_hidden_layers: 2}
tokenizer: runs/task/tokenizer
teacher: runs/task/grpo/model
steps: 900
batch-size: 16
warmup: 20
out: runs/task/distill
