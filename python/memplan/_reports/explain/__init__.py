"""Why a run ran out of memory, from its error text, its snapshot or its trace."""
