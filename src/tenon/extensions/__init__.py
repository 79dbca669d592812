"""From users' own functions and files, checked, to what the engine runs. docs/extending.md is their manual."""
