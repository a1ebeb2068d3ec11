# style judges form alone. minimind adds a reward model: --reward style FOLDER.
algo: grpo
model: runs/minimind/dpo/model
data: dataset/rlaif.jsonl # {"conversations": [...]}; the last assistant message is a placeholder, and is dropped
reward: style
reward-clip: 3 # for a reward model
max-new-tokens: 1024
lr: 3e-7
warmup: 0
out: runs/minimind/grpo
