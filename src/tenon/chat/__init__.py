"""From messages to a prompt, and from a reply to its parts."""
