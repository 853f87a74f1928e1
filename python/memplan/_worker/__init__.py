"""Code that runs only in worker processes. It patches torch and the standard library for good."""
