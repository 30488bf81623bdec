"""vLLM's arguments and objects in the forms that routers and engines exchange."""
