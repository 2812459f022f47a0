"""Tiny models with random weights, and a byte-level tokenizer with a ChatML template."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from babylon_rl.settings import TrainingSettings
from babylon_rl.training.learner import add_lora

# Like Qwen3's, this template drops the reasoning from any assistant turn that it is given.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer(corpus=()):
    """A token is a byte, unless words are learnt from a corpus."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if corpus:
        trainer = trainers.BpeTrainer(
            vocab_size=2000, initial_alphabet=alphabet, show_progress=False
        )
        core.train_from_iterator(corpus, trainer)
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=TEMPLATE,
    )


def model(architecture="llama", **changes):
    shape = {
        "vocab_size": 258,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "initializer_range": 0.2,
        "bos_token_id": 256,
        "eos_token_id": 257,
        "pad_token_id": 257,
    }
    if architecture == "qwen3_moe":
        shape |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    if architecture == "mistral":
        shape |= {"sliding_window": None}
    torch.manual_seed(0)
    made = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **shape | changes))
    for name, weight in made.named_parameters():
        if "norm" in name or name.endswith("bias"):  # At 1 and 0, leaving them out would pass.
            weight.data += 0.1 * torch.randn_like(weight)
    return made


def adapted(architecture="llama", seed=0, **changes):
    """A model, and the PEFT wrapper of its adapter."""
    base = model(architecture, **changes)
    adapter = add_lora(base, TrainingSettings(lora_rank=4)).eval()
    torch.manual_seed(seed)
    for name, weight in base.named_parameters():
        if "lora_B" in name:  # At zero, half of the gradients would agree trivially.
            torch.nn.init.normal_(weight, std=0.05)
    return base, adapter


def save_adapter(folder, seed=0):
    adapted(seed=seed)[1].save_pretrained(folder)
    return folder


def save(folder, **changes):
    model(**changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def save_with_words(folder, corpus):
    """A model that reads long prompts in as few tokens as a real one."""
    words = tokenizer(corpus)
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), words.eos_token_id)
    model(vocab_size=len(words), num_hidden_layers=1, **ids).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)
