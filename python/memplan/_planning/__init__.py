"""Finds a plan for one GPU: surveys the program, searches, and confirms the result by tracing it."""
