"""GRPO on a tiny language model, which is rewarded for even token ids.

`Tree` puts the rollouts of a prompt into one pass, and `token_logps` computes that prompt once and no padding.
"""

import torch
import transformers

import infeed
from infeed.integrations.transformers import token_logps

PROMPTS, GROUP, END = [[3, 4], [5, 6, 7], [8]], 8, 1


def roll_out(model):
    rollouts = []
    for prompt in PROMPTS:
        rows = model.generate(torch.tensor([prompt] * GROUP), do_sample=True, max_new_tokens=24)[:, len(prompt) :]
        answers = [row[: row.index(END) + 1] if END in row else row for row in rows.tolist()]
        rewards = torch.tensor([sum(token % 2 == 0 for token in answer) / len(answer) for answer in answers])
        for answer, reward, advantage in zip(
            answers, rewards, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True
        ):
            marks = [0] * len(prompt) + [1] * len(answer)
            advantages = advantage.expand(len(marks))
            rollouts.append(
                {"input_ids": prompt + answer, "loss_mask": marks, "advantage": advantages, "reward": reward}
            )
    return infeed.load(rollouts, dims={"input_ids": ["input_ids", "advantage"]})


def main():
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 16,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, eos_token_id=END, pad_token_id=0, bos_token_id=2)
    )
    optimizer, rewards = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(12):
        rollouts = roll_out(model)
        rewards.append(rollouts.column("reward").mean())
        with torch.no_grad():
            scoring = infeed.Loader(rollouts, infeed.Dynamic(512), collate=infeed.CausalLM(), to="torch")
            rollouts = rollouts.assign(old=scoring.map(lambda batch: token_logps(model, batch), per_token=True))
        collate = infeed.CausalLM(keep=["advantage", "old"])
        loader = infeed.Loader(rollouts, infeed.Tree(128), collate=collate, per_step=len(rollouts) // 2, to="torch")
        for step in loader.steps():
            for batch in step:
                ratio, advantage = (token_logps(model, batch) - batch["old"]).exp(), batch["advantage"]
                gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                (-gain[batch["labels"] != -100].sum() / batch["num_items_in_batch"]).backward()
            optimizer.step()
            optimizer.zero_grad()
    print(f"The mean reward rose from {rewards[0]:.2f} to {rewards[-1]:.2f}.")
    return rewards


if __name__ == "__main__":
    main()
