"""The same quantities from a separately loaded transformers model, one prompt at a time, with no metalocus code."""

from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer


class Oracle:
    def __init__(self, name):
        config = AutoConfig.from_pretrained(name)
        auto = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
        self.model = auto.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        depth = config.get_text_config().num_hidden_layers
        lists = (module for module in self.model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
        self.blocks = next(module for module in lists if len(module) == depth)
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


HEAD_OUTPUTS = ("o_proj", "c_proj", "dense", "out_proj")
NEURON_OUTPUTS = ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out")
HEAD_INPUTS = ("query", "key", "value")
FUSED = ("c_attn", "qkv_proj", "Wqkv", "query_key_value")


class Sites:
    """Plain PyTorch hooks at each component of an `Oracle`'s model."""

    def __init__(self, oracle):
        self.model, self.blocks = oracle.model, oracle.blocks
        config = self.model.config.get_text_config()
        self.n_heads = config.num_attention_heads
        self.n_kv_heads = getattr(config, "num_key_value_heads", self.n_heads)

    def place(self, component, layer):
        """A module, and whether the activation is its input."""
        block = self.blocks[layer]
        if component.startswith("resid"):
            return block, component == "resid_pre"
        if component in HEAD_INPUTS:
            names = (f"{component[0]}_proj", *FUSED)
            return next(module for name, module in block.named_modules() if name.split(".")[-1] in names), False
        in_attention = component in ("head", "attn_out")
        modules = {
            name: module
            for name, module in block.named_modules()
            if name.split(".")[-1] in (HEAD_OUTPUTS if in_attention else NEURON_OUTPUTS)
            and ("att" in name) == in_attention
        }
        if component.endswith("out") and hasattr(block, "post_feedforward_layernorm"):
            return (block.post_attention_layernorm if in_attention else block.post_feedforward_layernorm), False
        return next(iter(modules.values()), None) or block.mlp, component in ("head", "neuron")

    def share(self, component, layer, width):
        """The component's columns in its module's output, which a fused projection has beside the other two's."""
        names = {name.split(".")[-1] for name, _ in self.blocks[layer].named_modules()}
        if component not in HEAD_INPUTS or names.isdisjoint(FUSED):
            return slice(None)
        which, columns = HEAD_INPUTS.index(component), torch.arange(width)
        if "query_key_value" in names:  # head by head
            return columns.view(self.n_heads, 3, -1)[:, which].flatten()
        by_head = columns.view(self.n_heads + 2 * self.n_kv_heads, -1)
        return by_head.split([self.n_heads, self.n_kv_heads, self.n_kv_heads])[which].flatten()

    @torch.no_grad()
    def run(self, tokens, *visits):
        """Log-probabilities at each token. A visit is (component, layer, function of the [pos, width] activation)."""
        handles = []
        for component, layer, function in visits:
            module, is_input = self.place(component, layer)

            def through(value, function=function, site=(component, layer)):
                first = value[0] if isinstance(value, tuple | list) else value
                edited = first.reshape(len(tokens), -1).clone()
                share = self.share(*site, edited.shape[1])
                own = edited[:, share].clone()
                function(own)
                edited[:, share] = own
                edited = edited.reshape(first.shape)
                return (edited, *value[1:]) if isinstance(value, tuple | list) else edited

            handles.append(
                module.register_forward_pre_hook(lambda _m, inputs, f=through: f(inputs))
                if is_input
                else module.register_forward_hook(lambda _m, _i, output, f=through: f(output))
            )
        try:
            return self.model(tokens[None], use_cache=False).logits[0].double().log_softmax(-1)
        finally:
            for handle in handles:
                handle.remove()

    def read(self, tokens, component, layer):
        seen = []
        self.run(tokens, (component, layer, seen.append))
        return seen[0]

    def columns(self, component, unit, width):
        heads = {"head": self.n_heads, "query": self.n_heads, "key": self.n_kv_heads, "value": self.n_kv_heads}
        size = width // heads.get(component, width)
        return slice(None) if unit is None else slice(unit * size, (unit + 1) * size)

    def patch(self, source, component, layer, unit, counterparts):
        """A visit that writes the source's activation, where `counterparts` maps each token to the source's."""
        given = self.read(source, component, layer)
        columns = self.columns(component, unit, given.shape[1])

        def write(activation):
            for token, counterpart in counterparts.items():
                activation[token, columns] = given[counterpart, columns]

        return component, layer, write


def entropy(logp):
    return -(logp.exp() * logp).sum(-1).item()
