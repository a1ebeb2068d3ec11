# From nothing to a chat model on the built-in task, with no network. First train the tokenizer:
#   python -m nanorl.bpe --out runs/task/tokenizer
algo: pretrain
shape: {hidden_size: 128, intermediate_size: 384, num_hidden_layers: 3}
tokenizer: runs/task/tokenizer
steps: 300
batch-size: 32
base-lr: 2e-3
warmup: 20
out: runs/task/pretrain
