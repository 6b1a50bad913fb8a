"""One rank of a patched model under FSDP2, against the same model whole."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from kernel_routes.transformers import patch, server_weights, token_logprobs
from support.ranks import join_group
from support.tensors import assert_same_bits, relative_error
from support.trainers import tiny_model, token_ids, with_checkpointing, with_lora


def check(family, rank, *, patches_first):
    whole, model, ids = patch(tiny_model(family)), tiny_model(family).float(), token_ids(2, 9)
    if patches_first:
        patch(model)
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    heads = [] if model.config.tie_word_embeddings else [model.lm_head]
    if family == "llama":  # A group has hooks of another kind.
        heads = [[model.model.norm, model.lm_head]]
    for module in (*model.model.layers, *heads, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    with_checkpointing(patch(model))
    found, expected = token_logprobs(model, ids[rank, None]), token_logprobs(whole, ids)
    assert_same_bits(found.detach(), expected[rank, None].detach())
    found.mean().backward()
    expected.mean().backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        assert relative_error(ours.grad.full_tensor(), theirs.grad.double()) < 2**-6


def check_lora(family, rank):
    model, ids = with_lora(tiny_model(family).float()), token_ids(2, 9)[rank, None]
    policy = MixedPrecisionPolicy(torch.bfloat16)
    decoder = model.get_base_model().model
    tail = [decoder.norm, decoder.embed_tokens, model.lm_head]  # Accelerate groups tied weights.
    for module in (*decoder.layers, *[tail] * model.config.tie_word_embeddings, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    found, plain = token_logprobs(patch(model), ids), tiny_model(family)
    found.mean().backward()
    plain.load_state_dict(dict(server_weights(model)), strict=False)
    assert_same_bits(found.detach(), token_logprobs(patch(plain), ids).detach())


if __name__ == "__main__":
    (group,) = join_group()
    check("qwen3_moe", group.rank(), patches_first=True)
    check("qwen2", group.rank(), patches_first=False)
    check("llama", group.rank(), patches_first=False)
    check_lora("qwen2", group.rank())
    check_lora("qwen3_moe", group.rank())
    whole, ids = patch(tiny_model("qwen3")), token_ids(2, 9)
    found = token_logprobs(torch.nn.parallel.DistributedDataParallel(whole), ids)
    assert_same_bits(found.detach(), token_logprobs(whole, ids).detach())
    print("matched")
