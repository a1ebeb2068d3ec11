# The student is pretrained first: distillation's rate is too small to teach a fresh model.
algo: pretrain
shape:
  hidden_size: 384
  num_hidden_layers: 4
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 1216
  vocab_size: 6400
  rope_theta: 1e6
tokenizer: runs/minimind/tokenizer
data: dataset/pretrain.jsonl
max-len: 512
batch-size: 256
lr: 5e-4
warmup: 0
out: runs/minimind/student
