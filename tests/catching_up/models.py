"""A second tiny model, which shares neither token ids nor a chat template with the first."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from liveloop_policies.language.chat.dialect import Dialect
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.composing import Composer
from liveloop_policies.language.option_encoder import OptionEncoder
from liveloop_policies.language.prompts import Prompts
from tests.policies.helpers import language_config
from tests.tiny_models import ARCHITECTURES

_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|head|>system<|body|>Be kind.<|eot|>{% endif %}"
    "{% for message in messages %}<|head|>{{ message.role }}<|body|>{{ message.content }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|>{% endif %}"
)


def build_other_model(folder):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=True)
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|eot|>", "<|head|>", "<|body|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|eot|>", chat_template=_TEMPLATE
    )
    sizes = ARCHITECTURES["llama"] | {"max_position_embeddings": 1024}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=tokenizer.eos_token_id, **sizes
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, 0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Writer:
    """A model's text side, without its weights."""

    def __init__(self, folder):
        config = language_config(folder)
        checkpoint = Checkpoint(config)
        self.tokenizer = checkpoint.tokenizer
        prompts = Prompts(self.tokenizer)
        self.dialect = Dialect(checkpoint, prompts, config)
        options = OptionEncoder(checkpoint, prompts)
        self.composer = Composer(self.tokenizer, prompts, self.dialect, options, checkpoint.context_limit())

    def text(self, tokens):
        return self.tokenizer.decode(list(tokens))
