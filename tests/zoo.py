"""Tiny seeded models of many families, saved as users' folders are."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NO_SYSTEM = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system turn') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %}{{ m.content }}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)
CORPUS = [
    "Answer the question with the answer alone, in as few words as possible. system user assistant",
    "What is the capital of France? Which river flows through Budapest? Who composed the opera? Question: Answer:",
    "Which planet has the Great Red Spot?\n\n.\n",
]
SIZES = {
    "vocab_size": 384,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "initializer_range": 0.2,
}
GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 256}
GEMMA = GATED | {"head_dim": 16, "query_pre_attn_scalar": 9}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
FAMILIES = {
    "llama": ("llama", GATED),
    "qwen2": ("qwen2", GATED),
    "qwen3": ("qwen3", GATED | {"head_dim": 16}),
    "mistral": ("mistral", GATED | {"sliding_window": None}),
    "mistral-window": ("mistral", GATED | {"sliding_window": 32}),
    "mixtral": ("mixtral", GATED | {"num_local_experts": 3}),
    "phi3": ("phi3", GATED),
    "phi3-longrope": ("phi3", GATED | {"original_max_position_embeddings": 32, "rope_parameters": LONGROPE}),
    "gemma2": ("gemma2", GEMMA | {"sliding_window": 32, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA | {"sliding_window": 32, "sliding_window_pattern": 2}),
    "gpt2": ("gpt2", {"n_positions": 256}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 48, "max_position_embeddings": 256}),
    "opt": ("opt", {"ffn_dim": 48, "max_position_embeddings": 256, "init_std": 0.2}),
    "gpt_neo": (
        "gpt_neo",
        {"num_layers": 3, "attention_types": [[["global", "local", "global"], 1]], "window_size": 8},
    ),
    "bloom": ("bloom", {}),
    "mpt": ("mpt", {"max_seq_len": 256}),
    "olmo2": ("olmo2", GATED),
    "smollm3": ("smollm3", GATED | {"no_rope_layer_interval": 2}),
    "granite": ("granite", GATED | {"residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_multiplier": 0.2}),
    "cohere": ("cohere", GATED | {"logit_scale": 0.5}),
    "gptj": ("gptj", {"n_positions": 256, "rotary_dim": 4}),
}


def tokenizer(template):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(CORPUS, trainer)
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def save(family, folder, *, seed=0, template="usual"):
    kind, options = FAMILIES[family]
    torch.manual_seed(seed)
    model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **SIZES | options))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # with unit gains and zero biases, faults in folding stay invisible
                weight += 0.2 * torch.randn_like(weight)
    # Hostile to greedy decoding, and with enough stop ids that answers end at different steps.
    model.generation_config = tf.GenerationConfig(
        do_sample=True, temperature=3.0, repetition_penalty=5.0, eos_token_id=[1, *range(130, 170)]
    )
    model.save_pretrained(folder)
    if template == "usual":
        template = NO_SYSTEM if "mistral" in family else None if kind in ("gpt2", "opt", "bloom") else CHATML
    tokenizer(template).save_pretrained(folder)
    return folder
