# nanoGPT's small model for a CPU, on the bytes of a text such as Tiny Shakespeare:
#   python train.py --config configs/shakespeare.yaml --data input.txt
algo: pretrain
shape: {num_hidden_layers: 4, hidden_size: 128, intermediate_size: 344, num_attention_heads: 4, num_key_value_heads: 4}
max-len: 64
batch-size: 12
steps: 2000
lr: 1e-3
warmup: 100
weight-decay: 0.1
eval-share: 0.1
