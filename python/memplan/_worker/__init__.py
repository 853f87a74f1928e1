"""Code that runs only in worker processes. It patches torch and the standard library for good.

A tracing worker starts in `once` or `server`. Its `session` sets up the virtual `device`, the `sandbox` and the
`adapters`, and then runs one of the `programs`. `faults` and `children` see to it that no work is lost unnoticed. The
workers of `on_gpu` use a real GPU.
"""
