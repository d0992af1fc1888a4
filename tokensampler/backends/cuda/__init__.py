"""The CUDA back end. Importing it imports no framework."""
