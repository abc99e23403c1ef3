"""Edges on a plain transformers model, the slow and obvious way, with no metalocus code.

Every receiver gets a stream of its own, and each head's query, key and value is projected from its own stream.
"""

from contextlib import ExitStack

import torch

NORMS_AFTER = ("post_attention_layernorm", "post_feedforward_layernorm")


def part(block, *paths):
    modules = dict(block.named_modules())
    return next((modules[path] for path in paths if path in modules), None)


class Edges:
    def __init__(self, oracle):
        self.model, self.blocks, self.config = oracle.model, oracle.blocks, oracle.model.config
        self.n_heads = self.config.num_attention_heads
        self.n_groups = getattr(self.config, "num_key_value_heads", self.n_heads)
        self.is_parallel = self.config.model_type == "gpt_neox"
        self.final_norm = part(self.model, "model.norm", "transformer.ln_f", "gpt_neox.final_layer_norm")

    def run(self, tokens, reads=lambda receiver, stream, sent: stream, embedding=None):
        """The logits, and what each sender wrote. `reads` gives a receiver's input, knowing what was sent before it."""
        sent = {}

        def embed(_module, inputs):
            sent["embedding"] = inputs[0][0] if embedding is None else embedding
            return sent["embedding"][None], *inputs[1:]

        with ExitStack() as hooks:
            hooks.enter_context(self.blocks[0].register_forward_pre_hook(embed))
            for layer in range(len(self.blocks)):
                for handle in self._hook_block(layer, reads, sent):
                    hooks.enter_context(handle)
            hooks.enter_context(
                self.final_norm.register_forward_pre_hook(lambda _, x: reads("logits", x[0][0], sent)[None])
            )
            return self.model(tokens[None], use_cache=False).logits[0], sent

    def _hook_block(self, layer, reads, sent):
        block, seen = self.blocks[layer], {}
        has_norms_after = hasattr(block, NORMS_AFTER[1])
        before_attention = part(block, "input_layernorm", "ln_1") or (lambda x: x)
        before_mlp = part(block, *["pre_feedforward_layernorm"] if has_norms_after else [NORMS_AFTER[0], "ln_2"])
        output = part(block, "self_attn.o_proj", "attn.c_proj", "attention.dense")
        scale = getattr(self.config, "residual_multiplier", 1)

        def enter(_module, inputs):
            seen.update(stream=inputs[0][0], sent=dict(sent))

        def project(letters, module, _inputs, projected):
            projected = projected.clone()
            for letter in letters:
                for unit in range(self.n_heads if letter == "q" else self.n_groups):
                    own = before_attention(reads(f"L{layer}H{unit}.{letter}", seen["stream"], seen["sent"]))
                    columns = self._columns(letters, letter, unit, projected.shape[-1])
                    projected[0, :, columns] = module.forward(own)[:, columns]
            return projected

        def send_heads(module, inputs, total):
            z, bias = inputs[0][0], module.forward(0 * inputs[0][0])
            for head in range(self.n_heads):
                alone = z * (torch.arange(z.shape[1]) // (z.shape[1] // self.n_heads) == head)
                written = module.forward(alone) - bias
                if has_norms_after:  # the norm's gain, over the scale of all heads' sum
                    norm = getattr(block, NORMS_AFTER[0])
                    gain = norm.weight + ("gemma" in self.config.model_type)
                    size = (total[0].square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt()
                    written = gain * (written + bias / self.n_heads) / size
                sent[f"L{layer}H{head}"] = scale * written

        def read_mlp(_module, inputs):
            return reads(f"L{layer} mlp_in", inputs[0][0], seen["sent"] if self.is_parallel else sent)[None]

        def send_mlp(_module, _inputs, written):
            sent[f"L{layer} mlp_out"] = scale * written[0]

        yield block.register_forward_pre_hook(enter)
        fused = part(block, "self_attn.qkv_proj", "attn.c_attn", "attention.query_key_value")
        for letters, module in [("qkv", fused)] if fused else [(x, part(block, f"self_attn.{x}_proj")) for x in "qkv"]:
            yield module.register_forward_hook(lambda *call, letters=letters: project(letters, *call))
        yield output.register_forward_hook(send_heads)
        yield (before_mlp or block.mlp).register_forward_pre_hook(read_mlp)
        yield (getattr(block, NORMS_AFTER[1]) if has_norms_after else block.mlp).register_forward_hook(send_mlp)

    def _columns(self, letters, letter, unit, width):
        counts = [self.n_heads if own == "q" else self.n_groups for own in letters]
        size, place = width // sum(counts), letters.index(letter)
        start = 3 * unit + place if self.config.model_type == "gpt_neox" else sum(counts[:place]) + unit
        return slice(start * size, (start + 1) * size)

    @torch.no_grad()
    def patched(self, target, receiver, difference):
        """The logits, when one receiver reads the stream plus a difference."""
        return self.run(target, lambda name, stream, _: stream + difference if name == receiver else stream)[0]

    @torch.no_grad()
    def differences(self, source, target):
        (_, given), (_, own) = self.run(source), self.run(target)
        return {sender: given[sender] - own[sender] for sender in own}

    @torch.no_grad()
    def circuit(self, source, target, is_live):
        """The source's logits, when each edge that is not live carries its sender's output on the target."""
        _, on_target = self.run(target)

        def reads(receiver, stream, sent):
            return stream + sum(on_target[name] - sent[name] for name in sent if not is_live(name, receiver))

        return self.run(source, reads)[0]

    def estimates(self, source, target, metric, steps):
        """EAP-IG, for every edge."""
        differences, scores = self.differences(source, target), {}
        start = self.run(target)[1]["embedding"].detach()
        for step in range(steps):
            zeros, senders = {}, {}

            def reads(receiver, stream, sent, zeros=zeros, senders=senders):
                zeros[receiver], senders[receiver] = torch.zeros_like(stream, requires_grad=True), list(sent)
                return stream + zeros[receiver]

            logits, _ = self.run(target, reads, start + step / steps * differences["embedding"])
            for receiver, gradient in zip(
                zeros, torch.autograd.grad(metric(logits), list(zeros.values())), strict=True
            ):
                for sender in senders[receiver]:
                    score = (gradient * differences[sender]).sum().item() / steps
                    scores[sender, receiver] = scores.get((sender, receiver), 0) + score
        return scores
