"""Pictures and sounds, from a message's parts to the placeholder runs that the core encodes."""
