"""A client's protocol to session events and back. Each has a folder, and only `choice.py` names them."""
