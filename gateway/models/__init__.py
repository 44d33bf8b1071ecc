"""The built-in models. Only they import torch."""
