"""The automatic choices for tables and images."""
