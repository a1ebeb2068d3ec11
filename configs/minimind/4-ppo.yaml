# In place of GRPO. style judges form alone; minimind adds a reward model: --reward style FOLDER.
algo: ppo
model: runs/minimind/dpo/model
data: dataset/rlaif.jsonl
reward: style
max-new-tokens: 1024
lr: 3e-7
critic-lr: 5e-7
out: runs/minimind/ppo
