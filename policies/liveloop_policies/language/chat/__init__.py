"""Tools, reasoning and JSON answers: how they enter a prompt, are enforced, and are read from an answer."""
