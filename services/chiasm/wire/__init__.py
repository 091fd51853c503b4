"""What passes between the services: its types, its messages, and the gRPC that carries them."""
