"""Tuned CPU paths that give what plain PyTorch gives, up to rounding."""
