"""Which words of a question move a model's answer: IG, DIG and SIG."""
