"""What the methods of a sampler return, and how it prints."""
