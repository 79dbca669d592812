"""The tuner. Back ends import `sites`, `sources` and `wisdom` at every start, so those three stay light."""
