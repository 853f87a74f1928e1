"""Layouts over many GPUs: finding them, and setting them up with torch.distributed."""
