"""Reading what a model wrote: its thought, its answer and its tool calls. It needs no grammar."""
