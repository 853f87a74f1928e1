"""A run as a page, or as a timeline for Perfetto."""
