# minimind's chain, with its shapes and rates. Put its data files in dataset/, and first train the tokenizer:
#   python -m nanorl.bpe --data dataset/pretrain.jsonl --vocab-size 6400 --out runs/minimind/tokenizer
algo: pretrain
shape: # a Qwen3 of 63.9M parameters
  hidden_size: 768
  num_hidden_layers: 8
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 2432
  vocab_size: 6400
  rope_theta: 1e6
tokenizer: runs/minimind/tokenizer
data: dataset/pretrain.jsonl # {"text": ...}
max-len: 512
batch-size: 256
lr: 5e-4
warmup: 0
out: runs/minimind/pretrain
