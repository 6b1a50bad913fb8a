"""What a prompt is, and the built-in ones."""

from typing import Any

Chat = dict[str, Any]  # A chat request's `messages`, and perhaps its `tools`.
Prompt = str | list[int] | Chat

BUILT_IN: tuple[Prompt, ...] = (
    "The tide comes in twice a day because",
    "Question: A crate holds 14 jars. How many jars are in 23 crates?\nAnswer: Step by step,",
    'def merge_sorted(left, right):\n    """Joins two sorted lists."""\n',
    "The lighthouse keeper opened the letter, and",
    "To bake a plain loaf of bread, first",
    "English: The train leaves at nine, so pack tonight.\nFrench:",
    "-- The five customers who spent most last year\nSELECT",
    "Three differences between a virus and a bacterium:\n1.",
    "Dear Ms. Okafor,\n\nThank you for your patience while we",
    '{"city": "Lisbon", "country": "Portugal", "landmarks": [',
    "Claim: the square root of 2 is irrational.\nProof.",
    "Im Herbst ziehen viele Vögel nach Süden, weil",
    "长江是中国最长的河流。它",
    "The printing press changed Europe in several ways. The first",
    "#include <stdio.h>\n\n/* Prints the first twenty primes. */\n",
    "Customer: My laptop will not wake from sleep.\nSupport:",
)
