"""Pure decisions that the router, the engine and the simulator share."""
