"""Connections, routes and their guards, and each request from its arrival to its last byte."""
