# The same with 4 experts, one to a token: 198.4M parameters. Give the later stages --model runs/minimind/pretrain-moe.
algo: pretrain
shape:
  hidden_size: 768
  num_hidden_layers: 8
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 2432
  vocab_size: 6400
  rope_theta: 1e6
  num_experts: 4
  num_experts_per_tok: 1
tokenizer: runs/minimind/tokenizer
data: dataset/pretrain.jsonl
max-len: 512
batch-size: 256
lr: 5e-4
warmup: 0
out: runs/minimind/pretrain-moe
