"""State that follows the tokens on the host, and masks or forces one before the chain runs."""
