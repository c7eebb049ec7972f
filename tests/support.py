"""Tiny random models and scripted drafters that the tests share."""

import copy
import random
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from foredraft import CandidateGenerator, Tree
from tests.zoo import FAMILIES

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tiny_llama(family="llama", seed=0, **settings):
    """A random fp32 model of a family that takes Llama's settings, whose vocabulary fits `byte_tokenizer`."""
    settings = {
        "vocab_size": 259,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | settings
    kernel = {"attn_implementation": settings.pop("attn_implementation")} if "attn_implementation" in settings else {}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **settings), **kernel
        )
        randomise_vectors(model)
    return model.eval()


@cache
def family_model(name):
    """The model of a line of the zoo's `FAMILIES`, built once. Copy it before changing it."""
    return tiny_llama(name.split("/")[0], **copy.deepcopy(FAMILIES[name]))  # a config edits its dicts


def randomise_vectors(model):
    """Norms and scales start as ones and biases as zeros, which would hide mistakes."""
    learned = ("layer_scalar", "expert_bias", "e_score_correction_bias")
    buffers = [pair for pair in model.named_buffers() if pair[0].endswith(learned)]
    for name, tensor in [*model.named_parameters(), *buffers]:
        if tensor.ndim == 1 or name.endswith("_bias"):
            tensor.data += 0.2 * torch.randn_like(tensor)
        if name.endswith("A_log"):  # or a delta net would forget each token at once
            tensor.data -= 4


def byte_tokenizer():
    """<pad>, <s>, </s>, then a token for each byte; it has a chat template."""
    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: place for place, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def saved(model, folder):
    """The folder, with the model and `byte_tokenizer` saved in it as a user's would be."""
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def random_tree(rng, nodes, vocab_size):
    parents = [rng.randrange(-1, node) for node in range(nodes)]
    return Tree([rng.randrange(vocab_size) for _ in parents], parents, [0.5] * nodes)


class GarbageDrafter(CandidateGenerator):
    """Random trees, proposed with confidence."""

    def bind(self, target):
        self.rng, self.vocab_size = random.Random(0), target.backend.vocab_size

    def draft(self, tokens, budget):
        return random_tree(self.rng, self.rng.randint(0, min(budget, 8)), self.vocab_size)


class OracleDrafter(CandidateGenerator):
    """Knows the true sequences (prompt and answer). Each guess is right with chance `accuracy`,
    and has a wrong sibling before it, so that accepted paths have gaps to close."""

    def __init__(self, sequences, accuracy=0.7, depth=4, seed=0):
        self.sequences = [list(sequence) for sequence in sequences]
        self.accuracy, self.depth, self.rng = accuracy, depth, random.Random(seed)

    def bind(self, target):
        self.vocab_size = target.backend.vocab_size

    def draft(self, tokens, budget):
        known = next((s for s in self.sequences if s[: len(tokens)] == list(tokens)), [])
        guesses, parents, probs = [], [], []
        for depth, token in enumerate(known[len(tokens) :][: self.depth], 1):
            parents += [len(guesses) - 1] * 2
            right = self.rng.random() < self.accuracy
            guesses += [(token + 1) % self.vocab_size, token if right else (token + 2) % self.vocab_size]
            probs += [0.2 * 0.8**depth, 0.8**depth]
        return Tree(guesses, parents, probs)
