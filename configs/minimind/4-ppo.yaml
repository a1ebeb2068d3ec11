# In place of GRPO. style judges form alone; minimind adds a reward model: --reward style FOLDER.
algo: ppo
model: runs/minimind/dpo/model
data: dataset/rlaif.jsonl
reward: style
reward-clip: 3 # for a reward model
max-new-tokens: 1024
lr: 3e-7
warmup: 0
critic-lr: 5e-7
out: runs/minimind/ppo
