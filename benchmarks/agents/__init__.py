"""Agent conversations that are larger than the engines' caches."""
