"""The chains that keywords and generation configs stand for."""
