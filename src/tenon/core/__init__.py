"""The engine: the op graph, scheduling, state, the prefix cache and sampling. It imports no back end."""
