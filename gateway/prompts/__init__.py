"""What a model is asked: prompts and requests that links and built-in models build in the same way."""
