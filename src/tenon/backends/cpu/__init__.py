"""The CPU back end: a C kernel for each op and shape of the model, and a thread pool that walks them."""
