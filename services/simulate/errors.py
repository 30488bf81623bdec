class SimulationError(Exception):
    """The simulation cannot run. The message names the cause."""
