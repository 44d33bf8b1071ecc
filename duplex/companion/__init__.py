"""The companion: a turn-based worker beside the model, which does what that model cannot."""
