"""Real routers, gRPC and Redis over engines without a model, so that a benchmark sees Baton's own costs."""
