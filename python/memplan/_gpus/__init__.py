"""What memplan knows of GPUs: their profiles, and the cache of ops that were measured on them."""
