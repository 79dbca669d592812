"""A model that is larger than the GPU: the weights that do not fit stay in the host's memory."""
