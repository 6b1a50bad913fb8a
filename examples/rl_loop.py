"""On-policy RL in one process: sample from vLLM, score, step, and push the weights.

    KERNEL_ROUTES=on-policy python examples/rl_loop.py

The toy task is to write digits. Each step counts the log-probabilities that have the server's bits.
"""

import argparse
import json
import tempfile

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from vllm import LLM, SamplingParams

from kernel_routes.transformers import patch, token_logprobs
from transformers import AutoModelForCausalLM

PROMPTS = ["The answer is", "Once upon a time, there were"]
GROUP = 4  # Samples of each prompt.


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(1, len(text))


def sample(llm: LLM, tokens: int) -> tuple[Tensor, ...]:
    """Token ids and their mask, which were sampled, the server's log-probabilities, and rewards."""
    settings = SamplingParams(n=GROUP, temperature=1.0, max_tokens=tokens, logprobs=0)
    rows, is_sampled, logprobs, rewards = [], [], [], []
    for request in llm.generate(PROMPTS, settings, use_tqdm=False):
        for output in request.outputs:
            prompt = request.prompt_token_ids
            answer = output.token_ids
            rows.append(torch.tensor([*prompt, *answer]))
            is_sampled.append(torch.arange(1, len(rows[-1])) >= len(prompt))
            logprobs += [
                step[token].logprob for token, step in zip(answer, output.logprobs, strict=True)
            ]
            rewards.append(reward(output.text))
    masks = [torch.ones_like(row) for row in rows]
    padded = (pad_sequence(each, batch_first=True) for each in (rows, masks, is_sampled))
    return *padded, torch.tensor(logprobs), torch.tensor(rewards)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="Qwen/Qwen3-0.6B")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=16, help="the most in one sample")
    parser.add_argument("--arguments", type=json.loads, default={}, help="for vLLM, as JSON")
    options = parser.parse_args()
    room = {"max_model_len": 512, "gpu_memory_utilization": 0.3}
    llm = LLM(options.model, dtype="bfloat16", **room | options.arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # The master weights are FP32. Autocast rounds them as the server does when it loads them.
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    patch(model, engine="vllm").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    for step in range(options.steps):
        ids, mask, is_sampled, served, rewards = (x.to(device) for x in sample(llm, options.tokens))
        with torch.autocast(device, torch.bfloat16):
            logprobs = token_logprobs(model, ids, mask)
        equal = logprobs.detach()[is_sampled].view(torch.int32) == served.view(torch.int32)
        print(f"step {step}: reward {rewards.mean():.3f}, equal bits {equal.sum()} of {len(equal)}")

        # The importance ratio is exactly 1, so the loss needs no correction.
        groups = rewards.view(-1, GROUP)
        advantages = (groups - groups.mean(1, keepdim=True)).view(-1, 1)
        (-advantages * logprobs)[is_sampled].mean().backward()
        optimizer.step()
        optimizer.zero_grad()

        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})


if __name__ == "__main__":
    main()
