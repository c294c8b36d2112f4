"""Times each feature through each interface, on usual and large inputs."""
