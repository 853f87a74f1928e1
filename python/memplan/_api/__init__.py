"""The Python front door: the functions and classes that `memplan` exports."""
