"""Text for language models: tokenizers, and calls of prefill and decode signatures."""
