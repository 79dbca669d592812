"""The HTTP server.

A request passes `guard.py` and is routed by `app.py`. A class in `apis/` translates it for the model, and later
translates the reply back. `exchange.py` sees it through from its first byte to its last, while the one thread of
`driver.py` runs the engine.
"""
