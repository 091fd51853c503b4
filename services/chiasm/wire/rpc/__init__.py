"""gRPC between the services: streams, servers and pools of peers."""
