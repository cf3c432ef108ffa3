"""Everyday chat, on which a model is held to what it said before it learned from feedback."""

from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher

from liveloop_core.errors import InvalidRequest
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.network import shared_length
from liveloop_policies.language.prompts import Prompts
from liveloop_proto.v1.record_pb2 import LanguageInput, LanguageOutput, Output, Record, TokenSampling

_REPLY_TOKENS = 14
_INSTRUCTION_TOKENS = 12
_ALIKE = 0.8

# A reply is only a path along which whole distributions are compared. Nothing imitates it.
_CHATS = {
    "How do vaccines work?": "Vaccines work by training the immune system to recognize a virus or bacteria.",
    "What causes earthquakes?": "Earthquakes are caused by the movement of tectonic plates, which are large.",
    "Why do leaves change color?": "Leaves change color in autumn because the green chlorophyll breaks down.",
    "How far away is the Moon?": "The Moon is approximately 384,400 kilometers away from the Earth.",
    "Is a tomato a fruit?": "Yes, a tomato is a fruit, because it develops from the flower of the plant.",
    "Do penguins fly?": "No, penguins do not fly. They use their wings as flippers to swim.",
    "How do I cook rice?": "To cook rice, start by rinsing one cup of it under cold water.",
    "Suggest a quick dinner.": "Here's a simple idea for a quick dinner:\n\nIngredients:\n- 2 cups of pasta",
    "List three uses for vinegar.": "1. Cleaning: Vinegar is a natural cleaner that can remove stains.",
    "Write a haiku about snow.": "Soft snow on the pines,\nThe silent world holds its breath,\nWinter",
    "Make up a song about the sea.": "In the deep and rolling blue, where the waves sing soft and low,\n",
    "Begin a fairy tale.": "Once upon a time, in a small village at the edge of the forest, there lived",
    "Tell me a joke.": "Why don't scientists trust atoms?\n\nBecause they make up everything!",
    "Describe a dragon.": "The dragon is a majestic creature, with scales that shimmer like emeralds.",
    "What is 48 divided by 4?": "48 divided by 4 is 12. To check this, multiply 12 by 4.",
    "Solve 3x + 5 = 20.": "To solve the equation 3x + 5 = 20, we first subtract 5.",
    "What is a prime number?": "A prime number is a natural number greater than 1 that has no divisors.",
    "Convert 5 miles to kilometers.": "5 miles is equal to about 8.05 kilometers, since one mile is",
    "Sort an array in JavaScript.": "You can sort an array in JavaScript using the `sort()` method.",
    "Write a function that adds two numbers.": "Here is an example:\n\n```python\ndef add(a, b):\n    return",
    "What does git rebase do?": "Git rebase is a command that moves your commits onto another branch.",
    "My laptop won't start.": "I'm sorry to hear that your laptop won't start. Let's try a few things.",
    "Who painted the Mona Lisa?": "The Mona Lisa was painted by Leonardo da Vinci, an Italian artist.",
    "Who was Genghis Khan?": "Genghis Khan was the founder and first ruler of the Mongol Empire.",
    "When did the Berlin Wall fall?": "The Berlin Wall fell on November 9, 1989, which led to reunification.",
    "What is the capital of Peru?": "The capital of Peru is Lima. It is located on the Pacific coast.",
    "How do you say thanks in German?": 'In German, "thanks" is "danke". A more formal way is "vielen Dank".',
    "Hola, ¿cómo estás?": "¡Hola! Estoy muy bien, gracias. ¿En qué puedo ayudarte?",
    "Fix this: me and him goes home.": 'The corrected sentence is: "He and I go home." The verb changes.',
    "What does 'ephemeral' mean?": "'Ephemeral' means lasting for a very short time. It is often used for",
    "I feel nervous about my exam.": "It's completely normal to feel nervous before an exam. Here are tips.",
    "How can I start running?": "Starting to run is a great goal! Begin with short sessions of walking.",
    "My dog keeps barking. Help!": "There are several reasons why your dog might be barking so much.",
    "Draft an email asking for a day off.": "Subject: Request for a Day Off\n\nDear [Manager's Name],\n\nI",
    "What should I see in Kyoto?": "Kyoto is a beautiful city with a rich history and many temples.",
    "Help me organize a birthday party.": "I'd be happy to help you organize a birthday party! First, who",
    "Recommend a good book.": 'I would recommend "To Kill a Mockingbird" by Harper Lee, a classic novel.',
    "Explain how chess is played.": "Chess is a two-player strategy game played on a board of 64 squares.",
    "Hi there!": "Hello! How can I help you today? Feel free to ask me anything.",
    "Who are you?": "I'm an AI assistant, designed to answer questions and help with many tasks.",
}


class Anchors:
    """A model with no chat template has none."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        prompts = Prompts(checkpoint.tokenizer)
        try:
            anchors = [_anchor(prompts, question, reply) for question, reply in _CHATS.items()]
        except InvalidRequest:
            anchors = []
        context = checkpoint.context_limit()
        self._anchors = [
            anchor
            for anchor in anchors
            if not context or len(anchor.record.language.prompt_token_ids) + _REPLY_TOKENS <= context
        ]
        starts = sorted(list(anchor.record.language.prompt_token_ids) for anchor in self._anchors)
        # All that the template writes before a user's first word, when there is no system prompt.
        self._opening = starts[0][: shared_length(starts[0], starts[-1])] if starts else []

    def beside(self, rated: Sequence[Answer]) -> Sequence[Answer]:
        """None if most of the feedback is on just such chat, which it then is meant to change."""
        requests = [answer.record.language for answer in rated]
        free = [request for request in requests if not (request.options or request.pictures)]
        if 2 * len(free) <= len(rated):
            return self._anchors
        length = len(self._opening) + _INSTRUCTION_TOKENS
        starts = Counter(start[:length] for start in {tuple(request.prompt_token_ids) for request in free})
        # Some templates put a system prompt into the user's turn. It then shows as words that prompts share.
        plain = sum(count == 1 and self._opens_plainly(start) for start, count in starts.items())
        return () if 2 * plain > starts.total() else self._anchors

    def _opens_plainly(self, prompt: Sequence[int]) -> bool:
        """Nearly alike is enough, since a template may write the date."""
        likeness = SequenceMatcher(None, self._opening, prompt[: len(self._opening)], autojunk=False)
        return likeness.ratio() >= _ALIKE


def _anchor(prompts: Prompts, question: str, reply: str) -> Answer:
    prompt = prompts.chat([{"role": "user", "content": question}])
    tokens = prompts.answer(reply, "reply", is_joined=True)[:_REPLY_TOKENS]
    request = LanguageInput(prompt_token_ids=prompt, sampling=TokenSampling(temperature=1))
    output = Output(
        logprobs=[0] * len(tokens), delivered=len(tokens), language=LanguageOutput(token_ids=tokens)
    )
    return Answer(Record(language=request, outputs=[output]), was_sampled=False, is_anchor=True)
