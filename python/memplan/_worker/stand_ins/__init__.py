"""What takes the place of the things that a machine with no GPU often lacks: flash-attn, and a model's weights."""
