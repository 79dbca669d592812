"""One file for each API: its requests in the model's terms, and the model's replies in its own."""
