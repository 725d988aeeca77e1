"""Sample inputs: reading them, and binding them to a model's inputs."""
