"""Applies a layout on one rank, with torch.distributed's own parts."""
