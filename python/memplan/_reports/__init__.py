"""Turns a trace into a verdict, and shows it as text, pictures or a snapshot. Also explains real failures."""
