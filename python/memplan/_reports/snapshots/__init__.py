"""PyTorch's memory snapshots, in and out."""
