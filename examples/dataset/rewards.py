"""Teaches a model to name a capital, and say nothing else."""


def correct(answer):
    text, capital = answer["text"].strip(" .\n").lower(), answer["metadata"]["capital"].lower()
    if text == capital:
        return 1.0
    # Partial credit gives the first, wordy answers a direction.
    return 0.5 * len(capital) / len(text) + 0.25 if capital in text else 0.0
