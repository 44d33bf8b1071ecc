"""The ways to reach a model. `schemes.py` chooses one by the worker's URL."""
