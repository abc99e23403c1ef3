"""The same quantities from a separately loaded transformers model, one prompt at a time, with no metalocus code."""

from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Oracle:
    def __init__(self, name):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        depth = self.model.config.num_hidden_layers
        self.blocks = next(m for m in self.model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == depth)
        self.stops = {self.tokenizer.eos_token_id, *np.ravel(self.model.generation_config.eos_token_id).tolist()}
        if "<|im_end|>" in (self.tokenizer.chat_template or ""):
            self.stops.add(self.tokenizer.convert_tokens_to_ids("<|im_end|>"))

    @torch.no_grad()
    def run(self, tokens, layer=None, edit=None):
        """`edit` maps the last token's residual after block `layer` to its replacement."""
        resid = []

        def hook(module, _inputs, output):
            states = output[0] if isinstance(output, tuple) else output
            if len(resid) == layer:
                states[0, -1] = edit(states[0, -1].clone())
            resid.append(states[0, -1].clone())

        handles = [block.register_forward_hook(hook) for block in self.blocks]
        out = self.model(tokens, output_hidden_states=True, output_attentions=True, use_cache=False)
        for handle in handles:
            handle.remove()
        logp = out.logits[0, -1].log_softmax(-1).double()  # the paper's float32 log_softmax
        entropy = -(logp.exp() * logp).sum().item()
        return SimpleNamespace(
            logp=logp,
            entropy=entropy,
            varentropy=(logp.exp() * (logp + entropy) ** 2).sum().item(),
            resid=resid,
            hidden=[state[0, -1] for state in out.hidden_states],
            patterns=torch.cat(out.attentions),
        )

    def greedy(self, tokens, limit, *, chat):
        """The answer, the tokens up to its end, and their log-probabilities."""
        new, logprobs, text = [], [], ""
        for _ in range(limit):
            logp = self.run(tokens).logp
            token = logp.argmax().item()
            if token in self.stops:
                break
            new.append(token)
            text = self.tokenizer.decode(new, skip_special_tokens=True).lstrip()
            if not chat and "\n" in text:
                text = text.split("\n")[0]
                break
            logprobs.append(logp[token].item())
            tokens = torch.cat([tokens, torch.tensor([[token]])], dim=1)
        return text.strip(), tokens, logprobs


def locality(patterns, start=0):
    """Equation 3 as the paper writes it, over the rows from `start` on."""
    size = patterns.shape[-1]
    return sum(patterns[..., i, max(0, i - 3) : i + 4].sum(-1) for i in range(start, size)) / (size - start)
