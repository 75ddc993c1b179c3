"""An OpenAI-compatible server on transformers that answers as vLLM does. Run it with `python -m`."""
